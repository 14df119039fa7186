"""The CPU time of one job with three challengers of the champion's size, beside that of four jobs."""

import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession

from benchmarks import vowpal_wabbit
from benchmarks.cpu import cpu_seconds
from benchmarks.csv_drops import MICRO_BATCH, csv_job, images
from benchmarks.measuring import judged
from benchmarks.pages import Result, table
from benchmarks.sides import Job, with_streamfit
from tests.services import fashion

CHALLENGERS = {"challengers": {f"seed_{seed}": {"seed": seed} for seed in (1, 2, 3)}}
BATCHES_A_ROUND = 4


def costs(jobs: list[Job], file: Path, rounds: int) -> list[np.ndarray]:
    """For each job, the median CPU seconds of a micro-batch in the node, the tasks, the JVM and the driver."""
    spent: list[list[np.ndarray]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, own in zip(jobs, spent, strict=True):
            before = cpu_seconds(job)
            job([file] * BATCHES_A_ROUND)
            own.append((cpu_seconds(job) - before) / BATCHES_A_ROUND)
    roles = [each["role"] for each in jobs[1].trainer.status()["models"].values()]
    if roles.count("challenger") != 3:
        raise RuntimeError(f"Not every challenger has learned: {roles}")
    return [np.array([statistics.median(each) for each in zip(*own[1:], strict=True)]) for own in spent]


def line(name: str, alone: np.ndarray, together: np.ndarray) -> list[str]:
    reading, saved = alone[1:3].sum(), 4 * alone.sum() - together.sum()
    figures = [f"{1000 * each:,.0f}" for each in (4 * alone.sum(), together.sum(), reading)]
    return [name, *figures, f"{saved / reading:.1f}", judged(saved / reading, 1)]


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    (file := folder / "images.csv").write_text("".join(fashion.csv_lines(*images())))
    (clicks,), _ = vowpal_wabbit.write_round(folder, [0])
    sides = {"alone": {}, "together": CHALLENGERS}
    with ExitStack() as stack:
        jobs = [stack.enter_context(csv_job(spark, folder / f"images {name}", **keys)) for name, keys in sides.items()]
        rows = [line(f"{MICRO_BATCH:,} images", *costs(jobs, file, rounds))]
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(with_streamfit(spark, folder / name, vowpal_wabbit.build, {}, label="clicked", **keys))
            for name, keys in sides.items()
        ]
        rows.append(line(f"{vowpal_wabbit.MICRO_BATCH:,} clicks", *costs(jobs, clicks, rounds)))
    header = ["CPU ms of a micro-batch of CSV", "Four jobs", "One with three challengers", "One reading"]
    return Result([table([*header, "Readings saved", "Aim"], rows)])
