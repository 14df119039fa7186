"""Two workers against one."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from benchmarks.measuring import compare, time_in_turn
from benchmarks.pages import Result
from benchmarks.parquet_images import SOURCE, write_images
from benchmarks.sides import with_streamfit
from tests import models


def heavy() -> Any:
    import keras
    from keras import layers

    convolutions = [layers.Conv2D(32, 3, activation="relu") for _ in range(2)]
    start = [keras.Input((784,), name="pixels"), layers.Rescaling(1 / 255), layers.Reshape((28, 28, 1))]
    model = keras.Sequential([*start, *convolutions, layers.GlobalAveragePooling2D(), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    tables = []
    for title, build, rows, sync_every, loop, aim in (
        ("A heavy CNN, `sync_every = 16`", heavy, 4096, 16, {}, 1.7),
        ("The dense network, an all-reduce at each step", models.fashion, 30_000, 1, {}, 0.7),
        ("The same with `xla = false`", models.fashion, 30_000, 1, {"xla": False}, 0.7),
    ):
        file, sides = write_images(folder / f"{len(tables)}.parquet", rows), {}
        settings = {"label": "label", "batch_size": 128, "threads": 1, "sync_every": sync_every} | loop
        with ExitStack() as stack:
            for name, workers in (("2 workers", 2), ("1 worker", 1)):
                job = with_streamfit(
                    spark, folder / f"{name} {len(tables)}", build, SOURCE, workers=workers, **settings
                )
                sides[name] = partial(stack.enter_context(job), [file])
            seconds = time_in_turn(sides, rounds)
        tables.append(compare(title, rows, seconds, {"1 worker": aim}))
    return Result(tables)
