"""Fashion-MNIST as CSV drops into a 784-128-10 network, beside the job that a user would write by hand."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from benchmarks.both_libraries import submitted
from benchmarks.in_memory import limit
from benchmarks.measuring import compare, headline, time_in_turn
from benchmarks.pages import Result
from benchmarks.sides import Feed, Job, by_hand, phases, with_streamfit
from tests import models
from tests.services import Standalone, fashion

MINIBATCH = 64
MICRO_BATCH = 30_000
HAND = "Hand-written `foreachBatch`"
TFOS = "TensorFlowOnSpark 2.2.5"
FIT = "`fit` from memory, defaults"


@cache
def images() -> tuple[np.ndarray, np.ndarray]:
    """One micro-batch of pixels and labels."""
    pixels, labels = fashion.load("train")
    return pixels[:MICRO_BATCH], labels[:MICRO_BATCH]


def csv_job(spark: SparkSession, folder: Path, **settings: Any) -> AbstractContextManager[Job]:
    source = {"columns": ["label", "pixels[784]"]}
    return with_streamfit(spark, folder, models.fashion, source, label="label", batch_size=MINIBATCH, **settings)


@contextmanager
def both_jobs(spark: SparkSession, folder: Path) -> Iterator[tuple[Job, Feed]]:
    schema = ", ".join(["label int", *(f"p{number} int" for number in range(784))])
    model = models.fashion()

    def fit(frame: Any) -> Any:
        values = frame.to_numpy("float32")
        model.fit(values[:, 1:], values[:, 0], batch_size=MINIBATCH, shuffle=False, verbose=0)
        return model

    with (
        csv_job(spark, folder / "ours") as ours,
        by_hand(spark, folder / "theirs", lambda reader, path: reader.schema(schema).csv(path), fit) as theirs,
    ):
        yield ours, theirs


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    pixels, labels = images()
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels, labels)))
    plain, floats = models.fashion(), pixels.astype("float32")
    name, bare = limit(models.fashion, images, MINIBATCH)
    with (
        Standalone(folder) as cluster,
        submitted("train_step.py", file, cluster, folder, original=True, executors=1) as epoch,
        both_jobs(spark, folder) as (ours, theirs),
    ):
        sides = {
            "streamfit": lambda: ours([file]),
            HAND: lambda: theirs([file]),
            TFOS: epoch,
            FIT: lambda: plain.fit(floats, labels, MINIBATCH, verbose=0),
            name: bare,
        }
        seconds = time_in_turn(sides, rounds)
    speeds = compare("CSV drops", MICRO_BATCH, seconds, {HAND: 7, TFOS: 18, FIT: 1.5})
    line = headline(MICRO_BATCH, seconds, {HAND: "a hand-written `foreachBatch`", TFOS: "TensorFlowOnSpark"})
    return Result([speeds, phases({"streamfit": ours.batches[1:]})], line)
