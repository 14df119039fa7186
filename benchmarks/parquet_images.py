"""Fashion-MNIST as bytes in Parquet, beside the limit, for the dense network and for a small CNN."""

from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks.csv_drops import MICRO_BATCH, MINIBATCH, images
from benchmarks.in_memory import limit
from benchmarks.measuring import compare, time_in_turn
from benchmarks.pages import Result
from benchmarks.sides import phases, with_streamfit
from tests import models
from tests.services import fashion

SOURCE = {"format": "parquet"}


def cnn() -> Any:
    import keras
    from keras import layers

    start = [keras.Input((784,), name="pixels"), layers.Rescaling(1 / 255), layers.Reshape((28, 28, 1))]
    middle = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = keras.Sequential([*start, *middle, layers.Dense(64, "relu"), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def write_images(file: Path, rows: int) -> Path:
    pixels, labels = fashion.load("train")
    table = pa.table({"pixels": pa.array(map(bytes, pixels), pa.binary()), "label": labels})
    pq.write_table(pa.concat_tables([table] * (rows // len(table) + 1)).slice(0, rows), file, row_group_size=5000)
    return file


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    file, tables, batches = write_images(folder / "rows.parquet", MICRO_BATCH), [], {}
    for title, build, aim in (("Parquet images", models.fashion, 0.5), ("A small CNN on them", cnn, 0.85)):
        name, bare = limit(build, images, MINIBATCH)
        job = partial(with_streamfit, build=build, source=SOURCE, label="label", batch_size=MINIBATCH)
        with job(spark, folder / title) as ours, job(spark, folder / f"{title}, plain", xla=False) as plain:
            sides = {"streamfit": partial(ours, [file]), name: bare, "With `xla = false`": partial(plain, [file])}
            seconds = time_in_turn(sides, rounds)
        tables.append(compare(title, MICRO_BATCH, seconds, {name: aim}))
        batches[title] = ours.batches[1:]
    return Result([*tables, phases(batches)])
