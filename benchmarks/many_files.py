"""2,000 files of one row each, from their drop to their commit, beside Spark listing and counting them."""

import shutil
from functools import partial
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.csv_drops import csv_job, images
from benchmarks.measuring import judged, ratio, seconds_of, spread
from benchmarks.pages import Result, table
from benchmarks.sides import Job
from tests.services import fashion

FILES = 2000
WARM_UP_FILES = 200
SPARK = "Spark lists and counts them"


def write_files(folder: Path, lines: list[str]) -> Path:
    folder.mkdir()
    for number, line in enumerate(lines):
        (folder / f"{number}.csv").write_text(line)
    return folder


def train(job: Job, files: Path, count: int) -> None:
    """Their folder is renamed into the directory, so that all appear at once."""
    files.rename(job.drops / files.name)
    while count > 0:
        count -= job.await_batches(1)[0].manifest.batch_rows.read


def count_in_spark(spark: SparkSession, files: Path, count: int) -> None:
    if (found := spark.read.text(str(files)).count()) != count:
        raise RuntimeError(f"Spark counted {found} of {count} rows")


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    lines = fashion.csv_lines(*(each[:FILES] for each in images()))
    with (
        csv_job(spark, folder / "default", files_per_batch=None) as default,
        csv_job(spark, folder / "at once", files_per_batch=FILES) as at_once,
    ):
        jobs = {"streamfit": default, f"streamfit with `max_files_per_batch = {FILES}`": at_once}
        sides = {SPARK: partial(count_in_spark, spark)} | {name: partial(train, job) for name, job in jobs.items()}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(rounds + 1):
            for name, side in sides.items():
                count = FILES if turn or name == SPARK else WARM_UP_FILES
                files = write_files(folder / str(turn), lines[:count])
                seconds[name] += [seconds_of(partial(side, files, count))][:turn]
                # As a user would. The idle job's listings would otherwise slow the next side.
                shutil.rmtree(files if name == SPARK else jobs[name].drops / files.name)
    rows = [[SPARK, spread(seconds[SPARK], 2), "", ""]]
    for name in jobs:
        slower = ratio(seconds[SPARK], seconds[name])
        rows.append([name, spread(seconds[name], 2), f"{slower:.2f}", judged(slower, 3, at_most=True)])
    return Result([table([f"{FILES:,} files of one row", "Seconds", "Times Spark's", "Aim"], rows)])
