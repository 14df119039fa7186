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

from benchmarks.pages import table
from streamfit.cli.session import spark_session
from tests.services import spark_kafka_jars

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
IMAGES = Path(__file__).parents[1] / ".cache" / "charts"
_reached: dict[str, tuple[float, float]] = {}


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
        "spark.jars": ",".join(map(str, spark_kafka_jars())),
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }
    return spark_session(conf, verbose=False)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_in_turn(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each round of each side, after one round that warms it up."""
    turns = [{name: seconds_of(side) for name, side in sides.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in sides}


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many times as fast the first side is, from each side's seconds."""
    return statistics.median(theirs) / statistics.median(ours)


def judged(value: float, aim: float, *, at_most: bool = False) -> str:
    is_met = value <= aim if at_most else value >= aim
    return f"{'at most ' * at_most}{aim:g}: {'met' if is_met else '**missed**'}"


def compare(title: str, rows: int, seconds: Mapping[str, Sequence[float]], aims: Mapping[str, float]) -> str:
    """A table of the sides' speeds. The first side is ours, and `aims` are the ratios to reach, by side."""
    (name, ours), *others = seconds.items()
    lines = [[name, spread([rows / each for each in ours]), "", ""]]
    for name, theirs in others:
        gain = ratio(ours, theirs)
        verdict = judged(gain, aims[name]) if name in aims else ""
        lines.append([name, spread([rows / each for each in theirs]), f"{gain:.2f}", verdict])
        if verdict:
            _reached[f"{title.partition(',')[0]}: against {name.replace('`', '')}"] = gain, aims[name]
    return table([title, "Rows/s", "Our ratio", "Aim"], lines)


def headline(rows: int, seconds: Mapping[str, Sequence[float]], baselines: Mapping[str, str]) -> str:
    """The README's line for a comparison. `baselines` gives the words for each side that it names."""
    ours = next(iter(seconds.values()))
    gains = [(ratio(ours, seconds[side]), words) for side, words in baselines.items()]
    against = ", ".join(f"{gain:.{1 if gain > 2 else 2}f} times {words}" for gain, words in gains)
    return f"{round(rows / statistics.median(ours), -2):,.0f} rows/s: {against}"


def chart(file: Path) -> None:
    from matplotlib.figure import Figure

    if not _reached:
        return
    figure = Figure(figsize=(8.5, 1 + 0.33 * len(_reached)), layout="constrained")
    axes = figure.subplots()
    shares = [ratio / aim for ratio, aim in _reached.values()]
    bars = axes.barh(list(_reached), shares, color=["#2563c9" if share >= 1 else "#c2762a" for share in shares])
    axes.bar_label(bars, [f"{ratio:.2f} (aim {aim:g})" for ratio, aim in _reached.values()], padding=4, fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set(xlabel="Speed ratio, as a share of its aim", xlim=(0, 1.3 * max(*shares, 1)))
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110, metadata={"Software": None})
    print(f"\nChart: {file}")
