"""Fashion-MNIST as bytes in Parquet, beside the limit, for the dense network and for a small CNN."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks.measuring import report_rates, time_in_turn
from benchmarks.sides import from_memory, with_streamfit
from tests import models
from tests.services import fashion

ROWS = 30_000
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


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    file = write_images(folder / "rows.parquet", ROWS)
    columns = dict(zip(("pixels", "label"), (each[:ROWS] for each in fashion.load("train")), strict=True))
    for title, build, aim in (("Parquet images", models.fashion, 0.45), ("A small CNN on them", cnn, 0.85)):
        with with_streamfit(spark, folder / build.__name__, build, SOURCE, label="label", batch_size=64) as ours:
            sides = {"streamfit": lambda: ours([file]), "The limit": from_memory(build, columns, "label", 64)}
            seconds = time_in_turn(sides, rounds)
        report_rates(title, ROWS, seconds, {"The limit": aim})
