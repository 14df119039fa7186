"""Streaming jobs that stay up between rounds. Each round ends when its files are trained and saved."""

import itertools
import queue
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

import streamfit
from streamfit.config.settings import ModelSettings
from streamfit.observability.state import BatchDone
from streamfit.protocol.schedule import Schedule
from streamfit.protocol.schema import to_fields
from streamfit_connectors.records.contract import Column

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


def print_phases(batches: Sequence[BatchDone]) -> None:
    means = {name: statistics.median(each.phases[name] for each in batches) for name in batches[0].phases}
    phases = ", ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in means.items())
    whole = statistics.median(each.seconds for each in batches)
    print(f"\nMedian ms of a batch from its plan to its commit: {1000 * whole:.0f} ({phases})")


def from_memory(
    build: Callable[[], Any], columns: dict[str, np.ndarray], label: str, batch_size: int
) -> Callable[[], None]:
    """The limit: our own graph loop with its guard, on arrays, with XLA if that is faster."""
    from streamfit.learning.binding import bind
    from streamfit.learning.collectives import Group
    from streamfit.learning.learner import Learner

    settings = ModelSettings(label=label, batch_size=batch_size)
    fields = [Column(name, values.dtype.name, values.shape[1:]) for name, values in columns.items()]
    model, signature = bind(build(), build, fields, settings)
    learner = Learner(model, signature, to_fields(fields), settings, Group(), sync_every=1)
    arrays = [columns[each.name].astype(each.dtype).reshape(-1, *each.shape) for each in signature.columns]
    xla = learner.xla_is_faster([array[:1] for array in arrays])
    (schedule := Schedule(0, 1, batch_size)).add(len(arrays[0]), 0)
    step_plan = schedule.take(len(arrays[0]), final=True)

    def train() -> None:
        learner.begin(xla)
        learner.run(arrays, step_plan, 0)
        learner.finish()

    return train


@contextmanager
def with_streamfit(
    spark: SparkSession, folder: Path, build: Callable[[], Any], source: dict[str, Any], **settings: Any
) -> Iterator[Feed]:
    """Its `trainer` is the feed's attribute."""
    (drops := folder / "drops").mkdir(parents=True)
    with streamfit.Trainer(spark, build, checkpoint=folder / "checkpoint", metrics_port=0, **settings) as trainer:
        await_batches, batches = watch(trainer), list[BatchDone]()
        trainer.attach(source={"path": drops, "max_files_per_batch": 1} | source, trigger=f"{TRIGGER_MS}ms")

        def feed(files: Sequence[Path]) -> list[BatchDone]:
            drop(files, drops)
            batches.extend(await_batches(len(files)))
            return batches[-len(files) :]

        vars(feed)["trainer"] = trainer
        yield feed
        rows = trainer.status()["rows"]
        if rows["trained"] != rows["read"]:
            raise RuntimeError(f"Not every row was trained: {rows}")
        print_phases(batches)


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
