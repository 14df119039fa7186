import time
from contextlib import suppress

import psutil

NODE_MODULES = ("streamfit.cluster.supervisor", "streamfit.worker.server")


def wait_until(condition, timeout=90):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.05 + waited / 50, 0.3))  # asking HDFS or Kafka takes a core from what is being awaited
    return value


def of_living(processes, read):
    """What `read` gives for each process that is still there. Spark and Hadoop run helpers that end at any moment."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process] = read(process)
    return found
