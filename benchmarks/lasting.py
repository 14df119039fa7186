"""What a directory's job costs after many files have passed, with `clean` and without."""

import gc
import os
import shutil
import statistics
import tracemalloc
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.many_files import train, write_files
from benchmarks.measuring import judged, seconds_of
from benchmarks.pages import Result, table
from benchmarks.sides import with_streamfit
from tests import models
from tests.support import wait_until

WAVES, FILES = 40, 1000
MEASURES = ("Seconds for 1,000 files", "Logs under the checkpoint, KB", "Python's live memory, MB")


def log_bytes(checkpoint: Path) -> int:
    """The job deletes files and folders meanwhile, which `os.walk` passes over."""
    total = 0
    for folder, _, names in chain(os.walk(checkpoint / "ranges"), os.walk(checkpoint / "spark")):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(folder, name).stat().st_size
    return total


def waves(spark: SparkSession, folder: Path, source: dict[str, object]) -> list[list[float]]:
    """Without `clean` the files are deleted from outside, so that only the job's own records of them grow."""
    found = []
    tracemalloc.start()
    with with_streamfit(spark, folder, models.tally, source, None, label="y", xla=False) as job:
        for wave in range(WAVES):
            files = write_files(folder / f"wave-{wave}", ["id,y\n1,0\n"] * FILES)
            seconds = seconds_of(partial(train, job, files, FILES))
            if not source:
                shutil.rmtree(job.drops / files.name)
            wait_until(lambda: not any(job.drops.rglob("*.csv")))
            gc.collect()
            found.append([seconds, log_bytes(folder / "checkpoint") / 1024, tracemalloc.get_traced_memory()[0] / 2**20])
    tracemalloc.stop()
    return found


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    rows, quarter = [], WAVES // 4
    for name, source in {'`clean = "delete"`': {"clean": "delete", "clean_after": 0}, "Without": {}}.items():
        for measure, values in zip(
            MEASURES, zip(*waves(spark, folder / str(len(source)), source), strict=True), strict=True
        ):
            early, late = statistics.mean(values[quarter : 2 * quarter]), statistics.mean(values[-quarter:])
            verdict = judged(late / early, 1.15, at_most=True) if source else ""
            rows.append([name, measure, f"{early:,.1f}", f"{late:,.1f}", f"{late / early:.2f}", verdict])
    header = [f"{WAVES * FILES:,} files of one row", "Mean", "Second quarter", "Last quarter", "Ratio", "Aim"]
    return Result([table(header, rows)])
