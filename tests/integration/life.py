"""A job's later life, which the tests of files and of Kafka both go through on two workers."""

from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfit
from tests import tally
from tests.integration.harness import await_rows, drop, scrape, store_at, tallies
from tests.support import wait_until

HISTORY, BATCH = 300, 40


def write_history(folder):
    """Parquet in folders whose dates, and whose names as text, are in another order than their months."""
    for month in (10, 2, 1):
        first = {1: 0, 2: 100, 10: 200}[month]
        pq.write_table(pa.table({"id": range(first, first + 100), "y": [0] * 100}), sink := pa.BufferOutputStream())
        drop(folder, f"month={month}/part.parquet", sink.getvalue().to_pybytes(), modified=2000 - month)
    drop(folder, "month=1/notes.txt", "no records")
    return {"path": folder, "format": "parquet", "max_files_per_batch": 1, "include": "*.parquet"}


def ids_of(number):
    return range(HISTORY + number * BATCH, HISTORY + (number + 1) * BATCH)


def live_a_life(make_trainer, checkpoint, folder, source, send, exclude):
    """`send` adds a batch's ids to the live source. `exclude` names batch 2 of it in that source's own way."""
    (gate := folder / "gate").mkdir()
    (history := folder / "history").mkdir()
    backfill = write_history(history)
    challengers = {"twin": {}, "brittle": {"options": {"fails_on": ids_of(1)[0]}}}

    def trainer(size=1000):
        build = partial(tally.gated, gate, size=size)
        return make_trainer(build, workers=2, keep=50, challengers=challengers)

    def started(made):
        made.attach(source=source, backfill=backfill, trigger="50ms")
        return made

    def feed(running, *numbers):
        for number in numbers:
            send(number)
            await_rows(running, HISTORY + (number + 1) * BATCH)

    def assert_once(*batches):
        expected = Counter([*range(HISTORY), *(each for number in batches for each in ids_of(number))])
        assert tallies(checkpoint) == tallies(checkpoint, "twin") == tallies(checkpoint, "model") == expected

    # The history is stopped part of the way, and a live batch comes meanwhile.
    (gate / "slow").touch()
    running = started(trainer())
    await_rows(running, 100)
    send(0)
    metrics = wait_until(lambda: (found := scrape(running.metrics_url)).get("streamfit_feed_lag_files") and found)
    assert 0 < metrics["streamfit_catch_up_ratio{backfill}"] < 1
    running.stop()
    assert running.status()["catch_up"]["kind"] == "backfill"
    (gate / "slow").unlink()

    running = started(trainer())
    await_rows(running, HISTORY + BATCH)
    good = running.status()["commit"]
    feed(running, 1, 2)
    running.promote("twin")
    feed(running, 3)
    status = running.status()
    running.stop()
    assert_once(0, 1, 2, 3)
    months = [each["source"]["files"][0]["name"] for each in running.history()[:3]]
    assert months == [f"month={each}/part.parquet" for each in (1, 2, 10)]
    roles = {name: each["role"] for name, each in status["models"].items()}
    assert roles == {"twin": "champion", "model": "challenger", "brittle": "retired"}
    assert status["models"]["brittle"]["reason"] == f"ValueError: it cannot learn the id {ids_of(1)[0]}"

    # A replay from before the promotion is stopped half way, and the model grows there.
    counters = store_at(checkpoint).head().counters()
    trainer().rollback(good, replay=True, exclude=exclude, source=source)
    (gate / "slow").touch()
    running = started(trainer())
    await_rows(running, HISTORY + 2 * BATCH)
    metrics = wait_until(lambda: (found := scrape(running.metrics_url)).get("streamfit_feed_lag_seconds") and found)
    running._service.stop(is_forced=True)
    running.stop()
    (gate / "slow").unlink()
    assert metrics["streamfit_rows_total{trained}"] == counters["trained"]
    assert running.status()["catch_up"]["kind"] == "replay"

    with pytest.raises(streamfit.ConfigError, match="streamfit migrate"):
        started(trainer(2000))
    assert set(trainer(2000).migrate(source=source)["models"]) == {"model", "twin"}

    running = started(trainer(2000))
    feed(running, 4)
    status = running.status()
    assert_once(0, 1, 3, 4)
    assert status["rows"] == {
        "read": HISTORY + 5 * BATCH,
        "trained": HISTORY + 4 * BATCH,
        "rejected": 0,
        "skipped": BATCH,
        "waiting": 0,
    }
    assert [each["kind"] for each in status["changes"]] == [
        "retirement",
        "promotion",
        "replay",
        "retirement",
        "migration",
    ]
    assert (status["catch_up"], len(status["excluded"])) == (None, 1)
    assert store_at(checkpoint).head().counters()["trained"] == counters["trained"] + BATCH
    running.stop()
    return trainer(2000), good
