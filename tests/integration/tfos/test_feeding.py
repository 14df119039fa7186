"""Feeds in local mode. These functions import no TensorFlow, so their nodes start quickly."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

import pytest
from pyspark import TaskContext
from pyspark.sql import Row
from pyspark.streaming import StreamingContext

from streamfit.tfos import reservation
from tests.integration.harness import drop, id_csv, scrape
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:DStream is deprecated")


def record(folder, ctx):
    """Writes the batches that this worker got. While `hold` exists, it reads none."""
    batches = []
    feed = ctx.get_data_feed().synchronous_batches(8)
    while True:
        while (folder / "hold").exists():
            time.sleep(0.02)
        if (batch := next(feed, None)) is None:
            return (folder / f"{ctx.executor_id}.json").write_text(json.dumps(batches))
        batches.append(batch)


def recorded(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]


def rows_of(workers):
    return Counter(row[0] if isinstance(row, list) else row for each in workers for batch in each for row in batch)


def test_uneven_partitions_give_every_worker_the_same_steps_and_every_row_once_an_epoch(sc, start, tmp_path):
    uneven = sc.parallelize([range(1000), range(1000, 1007), range(0), range(1007, 1010)], 4).flatMap(list)
    cluster = start(record, tmp_path, nodes=3)

    cluster.train(uneven, 1)
    cluster.train(uneven.cache(), 1)  # now Spark holds the rows pickled
    cluster.shutdown()

    workers = recorded(tmp_path)
    assert rows_of(workers) == Counter([*range(1010)] * 2)
    assert [len(each) for each in workers] == [85] * 3
    assert sorted(sum(map(len, each)) for each in workers) == [673, 673, 674]


def test_a_partition_that_is_fed_again_adds_no_row_twice(sc, start, tmp_path):
    def fail_midway(rows):
        for number, row in enumerate(rows):
            if number == 9000 and TaskContext.get().partitionId() == 1:
                raise ValueError("midway")
            yield row

    cluster = start(record, tmp_path)
    cluster._nodes.feed_timeout = 60
    feeder, rows = cluster._feeds.feeder(), sc.parallelize(range(20_001), 2)
    with pytest.raises(Exception, match="midway"):
        rows.mapPartitions(fail_midway).foreachPartition(feeder.train)

    rows.foreachPartition(feeder.train)  # as Spark would, were it not in local mode
    cluster.shutdown()

    assert rows_of(recorded(tmp_path)) == Counter(range(20_001))


def test_tasks_wait_for_a_slow_function_and_lag_shows_it(sc, start, tmp_path):
    def count(folder, ctx):
        feed = ctx.get_data_feed()
        while (folder / "hold").exists():
            time.sleep(0.02)
        while not feed.should_stop():
            feed.next_batch(7)

    (tmp_path / "hold").touch()
    cluster = start(count, tmp_path, nodes=1)
    with ThreadPoolExecutor() as pool:
        feeding = pool.submit(cluster.train, sc.parallelize(range(300), 2).map(lambda _: bytes(1 << 20)), 1)
        wait_until(lambda: scrape(cluster.metrics_url).get("streamfit_feed_lag_seconds", 0) > 3)
        waiting = cluster._nodes.workers[0].report.waiting
        (tmp_path / "hold").unlink()
        feeding.result()

    metrics = scrape(cluster.metrics_url)
    assert 0 < waiting <= 40
    assert (metrics["streamfit_feed_lag_seconds"], metrics["streamfit_rows_total{trained}"]) == (0, 300)


def test_inference_is_lazy_and_keeps_order_for_any_rows_with_more_tasks_than_nodes(sc, start):
    class Point:
        def __init__(self, x):
            self.x = x

    def double(_, ctx):
        feed = ctx.get_data_feed(train_mode=False, input_mapping={"b": "second", "a": "first"})
        while not feed.should_stop():
            batch = feed.next_batch(33)
            feed.batch_results([Point(2 * each.x) for each in batch["second"]])

    cluster = start(double, nodes=1)
    results = cluster.inference(sc.parallelize(range(20_000), 7).map(lambda x: Row(a=None, b=Point(x))))
    assert scrape(cluster.metrics_url)["streamfit_rows_total{trained}"] == 0

    assert [each.x for each in results.take(3)] == [0, 2, 4]
    assert results.map(lambda each: each.x).collect() == list(range(0, 40_000, 2))
    assert cluster.inference(sc.parallelize([], 2)).collect() == []
    cluster.shutdown()
    with pytest.raises(Exception, match="was shut down before this job"):
        results.count()


def test_the_others_get_the_rows_of_a_worker_that_terminates_and_the_last_to_do_so_ends_the_job(sc, start, tmp_path):
    def read_some(folder, ctx):
        feed = ctx.get_data_feed()
        Path(folder, f"{ctx.executor_id}.json").write_text(str(len(feed.next_batch(10 + 50_000 * ctx.executor_id))))
        feed.terminate()

    cluster = start(read_some, tmp_path)

    cluster.train(sc.range(10**12, numSlices=100), 1)
    cluster.shutdown()

    assert recorded(tmp_path) == [10, 50_010]


def test_a_dstream_is_fed_until_a_stop_is_requested(sc, start, tmp_path):
    def stop_when_fed():
        wait_until(lambda: scrape(cluster.metrics_url)["streamfit_rows_total{trained}"] == 90)
        reservation.Client(cluster.cluster_meta["server_addr"]).request_stop()

    streaming = StreamingContext(sc, 0.2)
    cluster = start(record, tmp_path)
    cluster.train(streaming.queueStream([list(range(start, start + 30)) for start in (0, 30, 60)]))
    streaming.start()
    Thread(target=stop_when_fed).start()

    cluster.shutdown(streaming)

    assert rows_of(recorded(tmp_path)) == Counter(range(90))


def test_a_streaming_dataframe_has_its_sources_lag_and_goes_on_from_its_checkpoint(spark, start, drops, tmp_path):
    def run(name, ids):
        drop(drops, name, id_csv(ids))
        (tmp_path / "hold").touch()
        cluster = start(record, tmp_path, nodes=1)
        stream = spark.readStream.schema("id int, y int").option("header", True).csv(str(drops))
        cluster.train(stream, checkpoint=str(tmp_path / "checkpoint"))
        wait_until(lambda: scrape(cluster.metrics_url).get("streamfit_feed_lag_files") == 1)
        (tmp_path / "hold").unlink()
        wait_until(lambda: scrape(cluster.metrics_url)["streamfit_feed_lag_files"] == 0)
        reservation.Client(cluster.cluster_meta["server_addr"]).request_stop()
        cluster.shutdown()
        return rows_of(recorded(tmp_path))

    assert run("a.csv", range(20)) == Counter(range(20))
    assert run("b.csv", range(20, 50)) == Counter(range(20, 50))
