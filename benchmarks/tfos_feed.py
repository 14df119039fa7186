"""`DataFeed.next_batch` on streamfit and on TensorFlowOnSpark, with two one-core executors."""

from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.both_libraries import submitted
from benchmarks.csv_drops import TFOS
from benchmarks.measuring import compare, seconds_of
from benchmarks.pages import Result
from tests.services import Standalone, fashion

WARM_UP_SECONDS = 12
"""The executors' JVMs take this long to compile themselves, whichever side runs."""


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    pixels, labels = fashion.load("train")
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels, labels)))
    seconds = {}
    with Standalone(folder) as cluster:
        for name, original in (("streamfit", False), (TFOS, True)):
            with submitted("next_batch.py", file, cluster, folder, original=original) as epoch:
                epoch()
                warm = 0.0
                while warm < WARM_UP_SECONDS:
                    warm += seconds_of(epoch)
                seconds[name] = [seconds_of(epoch) for _ in range(rounds)]
    return Result([compare("`next_batch`, rows of 784 integers", len(labels), seconds, {TFOS: 10})])
