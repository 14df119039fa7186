import json
import time

WARM_UP_SECONDS = 12


def time_epochs(cluster, rows, rounds):
    """The warm-up is by time, as the executors' JVMs take that long to compile themselves, whichever side runs."""

    def epoch():
        started = time.perf_counter()
        cluster.train(rows, 1)
        return time.perf_counter() - started

    warm = 0
    while warm < WARM_UP_SECONDS:
        warm += epoch()
    seconds = [epoch() for _ in range(rounds)]
    cluster.shutdown()
    print("Seconds:", json.dumps(seconds), flush=True)
