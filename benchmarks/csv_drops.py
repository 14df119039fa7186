"""Fashion-MNIST as CSV drops into a 784-128-10 network, beside the job that a user would write by hand."""

from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

from benchmarks.measuring import report_rates, time_in_turn
from benchmarks.sides import by_hand, with_streamfit
from tests import models
from tests.services import fashion

MINIBATCH = 64
MICRO_BATCH = 30_000


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    pixels, labels = fashion.load("train")
    files = [folder / f"{start}.csv" for start in range(0, len(labels), MICRO_BATCH)]
    for file, rows in zip(files, np.split(np.arange(len(labels)), len(files)), strict=True):
        file.write_text("".join(fashion.csv_lines(pixels[rows], labels[rows])))
    schema = ", ".join(["label int", *(f"p{number} int" for number in range(784))])
    streamed, in_memory = models.fashion(), models.fashion()
    floats = pixels.astype("float32")

    def fit(frame: Any) -> Any:
        values = frame.to_numpy("float32")
        streamed.fit(values[:, 1:], values[:, 0], batch_size=MINIBATCH, shuffle=False, verbose=0)
        return streamed

    source = {"columns": ["label", "pixels[784]"]}
    with (
        with_streamfit(spark, folder / "ours", models.fashion, source, label="label", batch_size=MINIBATCH) as ours,
        by_hand(spark, folder / "theirs", lambda reader, path: reader.schema(schema).csv(path), fit) as theirs,
    ):
        sides = {
            "streamfit": lambda: ours(files),
            "Hand-written `foreachBatch`": lambda: theirs(files),
            "`model.fit` from memory, defaults": lambda: in_memory.fit(floats, labels, MINIBATCH, verbose=0),
        }
        seconds = time_in_turn(sides, rounds)
    report_rates(f"CSV drops, {MICRO_BATCH:,} rows a micro-batch", len(labels), seconds)
