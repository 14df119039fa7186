"""Streams that the user builds: DataFrames and DStreams."""

from collections import Counter

import pytest
from pyspark import TaskContext
from pyspark.sql import Row
from pyspark.sql.functions import udf
from pyspark.streaming import StreamingContext

import streamfit
from streamfit.engine.service import Service
from tests import models
from tests.integration.harness import await_rows, drop, id_csv, rejects, scrape, tallies
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:DStream is deprecated")


def csv_stream(spark, drops):
    return spark.readStream.schema("id int, y double").option("header", True).csv(str(drops))


def test_a_file_dataframe_is_recognised_so_it_has_lag_and_origins(spark, make_trainer, drops, checkpoint):
    drop(drops, "big.csv", id_csv(range(1000)))
    drop(drops, "small one.csv", id_csv(range(1000, 1007)) + "8,\n")
    drop(drops, "none.csv", id_csv([]))
    with make_trainer(workers=2) as trainer:
        trainer.attach(csv_stream(spark, drops).selectExpr("id", "y * 2 as y"), trigger="100ms")
        status = await_rows(trainer, 1008)
        wait_until(lambda: scrape(trainer.metrics_url).get("streamfit_feed_lag_files") == 0)

    assert tallies(checkpoint) == Counter(range(1007))
    assert status["steps"] == 32
    assert [each["origin"] for each in rejects(checkpoint)] == [f"file:{drops}/small one.csv, row 8"]


def test_an_unknown_source_is_trained_once_and_has_no_lag_metrics(spark, make_trainer, checkpoint):
    rate = spark.readStream.format("rate-micro-batch").options(rowsPerBatch=61, numPartitions=6).load()
    with make_trainer(models.tally) as trainer:
        trainer.attach(rate.selectExpr("value as id", "0.0 as y"), trigger="100ms")
        await_rows(trainer, 3 * 61)
        assert not [name for name in scrape(trainer.metrics_url) if "lag" in name]

    assert tallies(checkpoint) == Counter(range(61 * trainer.status()["batches"]))


def test_a_stateful_query_survives_the_skip_of_a_replayed_batch(spark, make_trainer, drops, checkpoint):
    def train():
        trainer = make_trainer()
        trainer.attach(csv_stream(spark, drops).dropDuplicates(["id"]), until_idle=True)
        assert trainer.await_termination(timeout=200)

    drop(drops, "a.csv", id_csv([*range(20), *range(10)]))
    train()
    for name in ("0", ".0.crc"):
        (checkpoint / "spark" / "0" / "commits" / name).unlink(missing_ok=True)
    drop(drops, "b.csv", id_csv(range(15, 30)))
    train()

    assert tallies(checkpoint) == Counter(range(30))


def test_a_stop_that_refuses_the_next_batch_logs_no_traceback(spark, make_trainer, caplog):
    rate = spark.readStream.format("rate-micro-batch").options(rowsPerBatch=10, numPartitions=1).load()
    trainer = make_trainer()
    trainer.attach(rate.selectExpr("value % 100 as id", "0.0d as y"), trigger=0)
    await_rows(trainer, 20)

    trainer.stop()

    assert "Halted" not in caplog.text


def test_a_static_dataframe_is_refused(spark, make_trainer):
    with pytest.raises(streamfit.ConfigError, match="readStream"):
        make_trainer().attach(spark.range(3))


def test_a_dstream_may_hold_dictionaries_rows_and_text(spark, make_trainer, checkpoint):
    context = spark.sparkContext
    batches = [
        context.parallelize([{"id": each, "y": 0} for each in range(100)] + [{"id": 5}], 3),
        context.parallelize([], 2),
        context.parallelize([Row(id=each, y=0.0) for each in range(100, 110)], 1),
        context.parallelize([f"{each},0" for each in range(110, 120)], 2),
    ]
    with make_trainer(workers=2) as trainer:
        trainer.attach(StreamingContext(context, 0.2).queueStream(batches), source={"columns": ["id", "y"]})
        status = await_rows(trainer, 121)

    assert tallies(checkpoint) == Counter(range(120))
    assert (status["batches"], status["rows"]["rejected"]) == (3, 1)


def test_a_text_file_stream_is_read_by_file_so_headers_work(spark, make_trainer, drops, checkpoint):
    streaming = StreamingContext(spark.sparkContext, 0.2)
    with make_trainer(models.tally) as trainer:
        trainer.attach(streaming.textFileStream(str(drops)))
        streaming.start()
        drop(drops, "a.csv", id_csv(range(40)))
        drop(drops, "b.csv.tmp", id_csv([0]))
        drop(drops, "c.csv", "y,id\n0,40\n")
        await_rows(trainer, 41)

    assert tallies(checkpoint) == Counter(range(41))


def test_a_dataframes_tasks_know_their_query_and_their_batch(spark, make_trainer, drops, checkpoint):
    @udf("long")
    def batch_number(_):
        task = TaskContext.get()
        assert task.getLocalProperty("sql.streaming.queryId")
        return int(task.getLocalProperty("streaming.sql.batchId"))

    drop(drops, "a.csv", id_csv(range(5, 15)))
    trainer = make_trainer(max_retries=0)
    trainer.attach(csv_stream(spark, drops).withColumn("id", batch_number("id")), until_idle=True)

    assert trainer.await_termination(timeout=200)
    assert tallies(checkpoint) == {0: 10}


def test_attaching_after_the_jvm_has_gone_raises_once_and_does_not_hang(make_trainer, drops, monkeypatch):
    def gone(_):
        raise ConnectionRefusedError

    monkeypatch.setattr(Service, "_jvm_context", property(gone))

    with make_trainer() as trainer, pytest.raises(streamfit.ClusterError, match="Spark has stopped"):
        trainer.attach(source={"path": drops})
