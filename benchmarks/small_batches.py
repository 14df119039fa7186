"""Micro-batches of 64 rows, back to back, so that Spark's planning and its logs count too."""

from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.csv_drops import HAND, both_jobs, csv_job
from benchmarks.measuring import compare, time_in_turn
from benchmarks.pages import Result
from benchmarks.sides import phases
from tests.services import fashion

BATCHES = 10
WARM_UP_BATCHES = 300


def write_rows(folder: Path, count: int = 64) -> Path:
    lines = fashion.csv_lines(*(each[:count] for each in fashion.load("t10k")))
    (file := folder / "rows.csv").write_text("".join(lines))
    return file


def warm_up(spark: SparkSession, folder: Path) -> None:
    """A new JVM spends half a second of each micro-batch compiling Spark, which a service soon leaves behind."""
    file = write_rows(folder, 1000)  # too large for the driver to read without Spark
    with csv_job(spark, folder) as feed:
        for _ in range(WARM_UP_BATCHES // BATCHES):
            feed([file] * BATCHES)


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    file = write_rows(folder)
    with both_jobs(spark, folder) as (ours, theirs):
        sides = {"streamfit": lambda: ours([file] * BATCHES), HAND: lambda: theirs([file] * BATCHES)}
        seconds = time_in_turn(sides, rounds)
    speeds = compare("64-row micro-batches", 64 * BATCHES, seconds, {HAND: 8})
    return Result([speeds, phases({"streamfit": ours.batches[BATCHES:]})])
