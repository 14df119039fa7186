"""What a `transform` costs, on CSV drops of images and of clicks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks import vowpal_wabbit
from benchmarks.csv_drops import MICRO_BATCH, MINIBATCH, images
from benchmarks.measuring import ratio, spread, time_in_turn
from benchmarks.pages import Result, table
from benchmarks.sides import with_streamfit
from tests import models
from tests.services import fashion

NONE = "No transform"


def transforms(column: str) -> dict[str, dict[str, Callable[[DataFrame], DataFrame]]]:
    """Sorting by the origin changes no row's place, but takes every column through the JVM."""

    def by_row(frame: DataFrame) -> DataFrame:
        return frame.withColumn(column, functions.abs(column))

    return {
        NONE: {},
        "One column computed, row by row": {"transform": by_row},
        "The same, and a sort": {"transform": lambda frame: by_row(frame).sortWithinPartitions("_origin")},
    }


def timed(
    spark: SparkSession, file: Path, rounds: int, build: Callable[[], Any], source: dict[str, Any], **settings: Any
) -> dict[str, list[float]]:
    with ExitStack() as stack:
        sides = {}
        for name, transform in transforms(settings["label"]).items():
            job = with_streamfit(spark, file.with_suffix("") / name, build, source | transform, **settings)
            sides[name] = partial(stack.enter_context(job), [file])
            sides[name]()  # a job's first batch settles its types
        return time_in_turn(sides, rounds)


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    (file := folder / "images.csv").write_text("".join(fashion.csv_lines(*images())))
    (clicks,), _ = vowpal_wabbit.write_round(folder, [0])
    columns = {"columns": ["label", "pixels[784]"]}
    workloads = {
        MICRO_BATCH: timed(spark, file, rounds, models.fashion, columns, label="label", batch_size=MINIBATCH),
        vowpal_wabbit.MICRO_BATCH: timed(spark, clicks, rounds, vowpal_wabbit.build, {}, label="clicked"),
    }
    lines = {name: [name] for name in transforms("")}
    for rows, seconds in workloads.items():
        for name, own in seconds.items():
            lines[name] += [spread([rows / each for each in own]), f"{ratio(own, seconds[NONE]):.2f}"]
    return Result([table(["CSV drops", "Images, rows/s", "Share", "Clicks, rows/s", "Share"], lines.values())])
