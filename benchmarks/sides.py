"""Streaming jobs that stay up between rounds. Each round ends when its files are trained and saved."""

import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

import streamfit

TRIGGER_MS = 50
Feed = Callable[[Sequence[Path]], None]
_numbers = itertools.count()


def drop(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        (folder / f"{next(_numbers)}{file.suffix}").hardlink_to(file)


@contextmanager
def with_streamfit(
    spark: SparkSession, folder: Path, build: Callable[[], Any], source: dict[str, Any], **settings: Any
) -> Iterator[Feed]:
    (drops := folder / "drops").mkdir(parents=True)
    with streamfit.Trainer(spark, build, checkpoint=folder / "checkpoint", metrics_port=0, **settings) as trainer:
        trainer.attach(source={"path": drops, "max_files_per_batch": 1} | source, trigger=f"{TRIGGER_MS}ms")

        def feed(files: Sequence[Path]) -> None:
            batches = trainer.status()["batches"] + len(files)
            drop(files, drops)
            while trainer.status()["batches"] < batches:
                trainer.await_termination(timeout=0.01)

        yield feed
        rows = trainer.status()["rows"]
        if rows["trained"] != rows["read"]:
            raise RuntimeError(f"Not every row was trained: {rows}")


@contextmanager
def by_hand(
    spark: SparkSession, folder: Path, read: Callable[[Any, str], DataFrame], train: Callable[[Any], Any]
) -> Iterator[Feed]:
    """`foreachBatch`, `toPandas` through Arrow, then `train`, whose model is saved."""
    (drops := folder / "drops").mkdir(parents=True)
    done: queue.SimpleQueue[int] = queue.SimpleQueue()

    def on_batch(frame: DataFrame, number: int) -> None:
        train(frame.toPandas()).save(folder / "model.keras")
        done.put(number)

    def feed(files: Sequence[Path]) -> None:
        drop(files, drops)
        for _ in files:
            done.get(timeout=600)

    stream = read(spark.readStream.option("maxFilesPerTrigger", 1), str(drops))
    writer = stream.writeStream.foreachBatch(on_batch).option("checkpointLocation", str(folder / "checkpoint"))
    query = writer.trigger(processingTime=f"{TRIGGER_MS} milliseconds").start()
    try:
        yield feed
    finally:
        query.stop()
