"""Times sides in turn, so that a noisy machine treats them alike, and reports medians and ratios."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path

from pyspark.sql import SparkSession

from streamfit.cli.session import spark_session

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.processor())
    packages = ", ".join(f"{name} {version(name)}" for name in ("pyspark", "tensorflow", "keras"))
    return f"{CORES} cores of {processor}; Python {platform.python_version()}, {packages}"


def local_spark() -> AbstractContextManager[SparkSession]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # nodes import the builders
    conf = {
        "spark.master": f"local[{max(CORES, 2)}]",
        "spark.driver.memory": "4g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }
    return spark_session(conf, verbose=False)


def time_in_turn(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each round of each side, after one round that warms it up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            started = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def report_rates(title: str, rows: int, seconds: Mapping[str, Sequence[float]]) -> None:
    """The first side is ours."""
    ours = statistics.median(next(iter(seconds.values())))
    print(f"\n{title}\n\n| Side | Rows/s: median (range) | streamfit's ratio |\n|---|---|---|")
    for name, times in seconds.items():
        rates = [rows / each for each in times]
        print(f"| {name} | {spread(rates)} | {statistics.median(times) / ours:.2f} |", flush=True)
