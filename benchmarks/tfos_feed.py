"""`DataFeed.next_batch` on streamfit and on TensorFlowOnSpark, with two one-core executors."""

from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.both_libraries import seconds_of
from benchmarks.measuring import report_rates
from tests.services import Standalone, fashion


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    pixels, labels = fashion.load("train")
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels, labels)))
    with Standalone(folder) as cluster:
        seconds = {
            name: seconds_of("next_batch.py", [file, rounds], cluster, folder, original=original)
            for name, original in (("streamfit", False), ("TensorFlowOnSpark 2.2.5", True))
        }
    report_rates("next_batch, with rows of 784 integers", len(labels), seconds, {"TensorFlowOnSpark 2.2.5": 10})
