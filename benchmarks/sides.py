"""Streaming jobs that stay up between rounds. Each round ends when its files are trained and saved."""

import itertools
import queue
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

import streamfit
from benchmarks.pages import table
from streamfit.observability.state import BatchDone

TRIGGER_MS = 50
Feed = Callable[[Sequence[Path]], Any]
_numbers = itertools.count()


def drop(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        (folder / f"{next(_numbers)}{file.suffix}").hardlink_to(file)


def watch(trainer: streamfit.Trainer) -> Callable[[int], list[BatchDone]]:
    """Gives a function that waits for that many more commits. Polling would take a share of the cores."""
    done: queue.SimpleQueue[BatchDone] = queue.SimpleQueue()
    trainer._state.observers.append(done.put)

    def await_batches(count: int) -> list[BatchDone]:
        batches: list[BatchDone] = []
        while len(batches) < count:
            try:
                batches.append(done.get(timeout=1))
            except queue.Empty:
                trainer.await_termination(timeout=0)
        return batches

    return await_batches


def phases(sides: Mapping[str, Sequence[BatchDone]]) -> str:
    """A table of where each side's micro-batches spent their time."""
    names, rows = list(next(iter(sides.values()))[0].phases), []
    for side, batches in sides.items():
        seconds = zip(*([*map(each.phases.get, names), each.seconds] for each in batches), strict=True)
        rows.append([side, *(f"{1000 * statistics.median(each):,.0f}" for each in seconds)])
    return table(["Median ms of a micro-batch", *map(str.capitalize, names), "From plan to commit"], rows)


class Job:
    """A running trainer. Calling it drops files, and returns their micro-batches once they are committed."""

    def __init__(self, trainer: streamfit.Trainer, drops: Path) -> None:
        self.trainer, self.drops = trainer, drops
        self.await_batches = watch(trainer)
        self.batches: list[BatchDone] = []

    def __call__(self, files: Sequence[Path]) -> list[BatchDone]:
        drop(files, self.drops)
        self.batches += self.await_batches(len(files))
        return self.batches[-len(files) :]


@contextmanager
def with_streamfit(
    spark: SparkSession,
    folder: Path,
    build: Callable[[], Any],
    source: dict[str, Any],
    files_per_batch: int | None = 1,
    **settings: Any,
) -> Iterator[Job]:
    """`files_per_batch` of None leaves that setting at its default."""
    (drops := folder / "drops").mkdir(parents=True)
    limit = {"max_files_per_batch": files_per_batch} if files_per_batch else {}
    with streamfit.Trainer(spark, build, checkpoint=folder / "checkpoint", metrics_port=0, **settings) as trainer:
        job = Job(trainer, drops)
        trainer.attach(source={"path": drops} | limit | source, trigger=f"{TRIGGER_MS}ms")
        yield job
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
