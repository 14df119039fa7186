"""Micro-batches of 64 rows, back to back, so that Spark's planning and its logs count too."""

from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.csv_drops import HAND, both_jobs
from benchmarks.measuring import report_rates, time_in_turn
from tests.services import fashion

BATCHES = 10


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(*(each[:64] for each in fashion.load("t10k")))))
    with both_jobs(spark, folder) as (ours, theirs):
        sides = {"streamfit": lambda: ours([file] * BATCHES), HAND: lambda: theirs([file] * BATCHES)}
        seconds = time_in_turn(sides, rounds)
    report_rates("64-row micro-batches", 64 * BATCHES, seconds, {HAND: 2})
