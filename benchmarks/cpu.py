"""Which process spends the CPU time of a micro-batch, and whether the default number of threads is the fast one."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from pyspark.sql import SparkSession

from benchmarks import vowpal_wabbit
from benchmarks.csv_drops import MICRO_BATCH, csv_job, images
from benchmarks.measuring import compare, seconds_of, time_in_turn
from benchmarks.pages import Result, table
from benchmarks.sides import Job, with_streamfit
from tests.integration.harness import node_processes
from tests.services import fashion


def cpu_seconds(job: Job) -> np.ndarray:
    """Of the node, the tasks, the JVM and the driver, so far."""
    ((_, node),), driver = node_processes(job.trainer), psutil.Process()
    tasks, jvms = [], []
    for each in driver.children(recursive=True):
        with suppress(psutil.Error):
            tasks += [each] * ("pyspark.daemon" in each.cmdline())
            jvms += [each] * (each.name() == "java")
    return np.array([sum(sum(each.cpu_times()[:2]) for each in group) for group in ([node], tasks, jvms, [driver])])


def profile(job: Job, file: Path, rounds: int) -> list[str]:
    job([file] * 2)
    before, count = cpu_seconds(job), 4 * rounds
    seconds = seconds_of(partial(job, [file] * count))
    return [f"{1000 * each / count:,.0f}" for each in (*(cpu_seconds(job) - before), seconds)]


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    (file := folder / "images.csv").write_text("".join(fashion.csv_lines(*images())))
    (clicks,), _ = vowpal_wabbit.write_round(folder, [0])
    with with_streamfit(spark, folder / "clicks", vowpal_wabbit.build, {}, label="clicked") as job:
        rows = [[f"{vowpal_wabbit.MICRO_BATCH:,} clicks", *profile(job, clicks, rounds)]]
    with csv_job(spark, folder / "default") as default:
        rows.append([f"{MICRO_BATCH:,} images", *profile(default, file, rounds)])
        with csv_job(spark, folder / "one", threads=1) as one:
            sides = {"The default": partial(default, [file] * 3), "`threads = 1`": partial(one, [file] * 3)}
            seconds = time_in_turn(sides, rounds)
    header = ["Mean CPU ms of a micro-batch of CSV", "Node", "Tasks", "JVM", "Driver", "Elapsed ms"]
    return Result([table(header, rows), compare("Threads", 3 * MICRO_BATCH, seconds, {"`threads = 1`": 0.95})])
