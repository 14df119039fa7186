"""More workers, more rows in a micro-batch, and the overlap of reading with training."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import report_rates, spread, time_in_turn
from benchmarks.parquet_images import SOURCE, write_images
from benchmarks.sides import watch, with_streamfit
from tests import models
from tests.integration.harness import node_processes

WAIT_SECONDS = 0.2


def heavy() -> Any:
    import keras
    from keras import layers

    convolutions = [layers.Conv2D(32, 3, activation="relu") for _ in range(2)]
    start = [keras.Input((784,), name="pixels"), layers.Rescaling(1 / 255), layers.Reshape((28, 28, 1))]
    model = keras.Sequential([*start, *convolutions, layers.GlobalAveragePooling2D(), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def two_workers(spark: SparkSession, folder: Path, rounds: int) -> None:
    for title, build, rows, sync_every, aims in (
        ("Two workers on a heavy CNN, with one thread each and `sync_every = 16`", heavy, 4096, 16, {"1 worker": 1.7}),
        ("Two workers on the dense network, with an all-reduce at each step", models.fashion, 30_000, 1, {}),
    ):
        file, sides = write_images(folder / f"for {rows}.parquet", rows), {}
        settings = {"label": "label", "batch_size": 128, "threads": 1, "sync_every": sync_every, "xla": False}
        with ExitStack() as stack:
            for name, workers in (("2 workers", 2), ("1 worker", 1)):
                job = with_streamfit(spark, folder / f"{name} {rows}", build, SOURCE, workers=workers, **settings)
                sides[name] = partial(stack.enter_context(job), [file])
            seconds = time_in_turn(sides, rounds)
        report_rates(title, rows, seconds, aims)


def ten_times_the_rows(spark: SparkSession, folder: Path, rounds: int) -> None:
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
        ((_, node),) = node_processes(vars(feed)["trainer"])
        print("\n| Rows in a micro-batch | Seconds | The node's peak, MB, with 32 MB for staging |\n|---|---|---|")
        for rows in files:
            (seconds,) = time_in_turn({"": partial(train, rows)}, rounds).values()
            print(f"| {rows:,} | {spread(seconds, 2)} | {peaks[rows]} |", flush=True)


def wait_for_source(batches: Iterator[Any]) -> Iterator[Any]:
    time.sleep(WAIT_SECONDS * 2)
    yield from batches


def waiting_model() -> Any:
    return models.tally(on_step=lambda _: time.sleep(WAIT_SECONDS))


def overlap(spark: SparkSession, folder: Path, rounds: int) -> None:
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
    print(f"\nThe phases one after another, over the batch's time: {spread(gains, 2)}", flush=True)


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    for part in (two_workers, ten_times_the_rows, overlap):
        part(spark, folder, rounds)
