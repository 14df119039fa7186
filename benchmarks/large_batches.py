"""More rows in a micro-batch, and the overlap of reading with training."""

import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import spread, time_in_turn
from benchmarks.pages import Result, table
from benchmarks.parquet_images import SOURCE, write_images
from benchmarks.sides import watch, with_streamfit
from tests import models
from tests.integration.harness import node_processes

WAIT_SECONDS = 0.2


def ten_times_the_rows(spark: SparkSession, folder: Path, rounds: int) -> str:
    def train(rows: int) -> None:
        feeding = threading.Thread(target=feed, args=([files[rows]],))
        feeding.start()
        while feeding.is_alive():
            peaks[rows] = max(peaks.get(rows, 0), node.memory_info().rss >> 20)
            feeding.join(0.02)

    files = {rows: write_images(folder / f"{rows}.parquet", rows) for rows in (30_000, 300_000)}
    peaks: dict[int, int] = {}
    settings = {"label": "label", "batch_size": 64, "staging_memory": "32MB"}
    with with_streamfit(spark, folder / "volume", models.fashion, SOURCE, **settings) as feed:
        ((_, node),) = node_processes(feed.trainer)
        lines = []
        for rows in files:
            (seconds,) = time_in_turn({"": partial(train, rows)}, rounds).values()
            lines.append([f"{rows:,}", spread(seconds, 1), f"{peaks[rows]:,}"])
    return table(["Rows in a micro-batch", "Seconds", "The node's peak, MB"], lines)


def wait_for_source(batches: Iterator[Any]) -> Iterator[Any]:
    time.sleep(WAIT_SECONDS * 2)
    yield from batches


def waiting_model() -> Any:
    return models.tally(on_step=lambda _: time.sleep(WAIT_SECONDS))


def overlap(spark: SparkSession, folder: Path, rounds: int) -> str:
    """Reading and training each wait about as long, so the machine's two cores do not limit either."""
    rate = spark.readStream.format("rate-micro-batch").options(rowsPerBatch=160, numPartitions=16).load()
    stream = rate.selectExpr("value as id", "0.0d as y").mapInArrow(wait_for_source, "id long, y double")
    settings = {"label": "y", "batch_size": 10, "xla": False, "metrics_port": 0}
    with streamfit.Trainer(spark, waiting_model, checkpoint=folder / "overlap", **settings) as trainer:
        await_batches = watch(trainer)
        trainer.attach(stream, trigger=0)
        batches = await_batches(min(rounds, 2) + 1)[1:]
        trainer._service.stop(is_forced=True)
    gains = [sum(each.phases.values()) / each.seconds for each in batches]
    return table(["Overlap", "The sum of the phases over the batch's time"], [["Both wait", spread(gains, 1)]])


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    return Result([part(spark, folder, rounds) for part in (ten_times_the_rows, overlap)])
