"""Fashion-MNIST as CSV drops into a 784-128-10 network, beside the job that a user would write by hand."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from benchmarks.both_libraries import seconds_of
from benchmarks.measuring import report_rates, time_in_turn
from benchmarks.sides import Feed, by_hand, from_memory, with_streamfit
from tests import models
from tests.services import Standalone, fashion

MINIBATCH = 64
MICRO_BATCH = 30_000
HAND = "Hand-written `foreachBatch`"
TFOS = "TensorFlowOnSpark 2.2.5"
FIT = "`fit` from memory, defaults"


def csv_job(spark: SparkSession, folder: Path, **settings: Any) -> AbstractContextManager[Feed]:
    source = {"columns": ["label", "pixels[784]"]}
    return with_streamfit(spark, folder, models.fashion, source, label="label", batch_size=MINIBATCH, **settings)


@contextmanager
def both_jobs(spark: SparkSession, folder: Path) -> Iterator[tuple[Feed, Feed]]:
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


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    pixels, labels = (each[:MICRO_BATCH] for each in fashion.load("train"))
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels, labels)))
    plain, tuned, floats = models.fashion(), models.fashion(), pixels.astype("float32")
    tuned.compile("adam", tuned.loss, metrics=["accuracy"], steps_per_execution=128, jit_compile=True)
    with both_jobs(spark, folder) as (ours, theirs), csv_job(spark, folder / "one thread", threads=1) as on_one_thread:
        sides = {
            "streamfit": lambda: ours([file]),
            "streamfit with `threads = 1`": lambda: on_one_thread([file]),
            HAND: lambda: theirs([file]),
            FIT: lambda: plain.fit(floats, labels, MINIBATCH, verbose=0),
            "`fit` from memory, XLA and 128 steps a call": lambda: tuned.fit(floats, labels, MINIBATCH, verbose=0),
            "The limit": from_memory(models.fashion, {"pixels": pixels, "label": labels}, "label", MINIBATCH),
        }
        seconds = time_in_turn(sides, rounds)
    with Standalone(folder) as cluster:
        seconds[TFOS] = seconds_of("train_step.py", [file, rounds], cluster, folder, original=True, executors=1)
    report_rates(f"CSV drops, {MICRO_BATCH:,} rows a micro-batch", MICRO_BATCH, seconds, {HAND: 4, TFOS: 15, FIT: 1.5})
