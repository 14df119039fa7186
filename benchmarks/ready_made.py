"""The speed of `linear` and `auto` on the two click workloads, beside the hand-written model of each."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pyarrow import csv
from pyspark.sql import SparkSession

import streamfit
from benchmarks import clicks, vowpal_wabbit
from benchmarks.measuring import judged, ratio, seconds_of, spread
from benchmarks.pages import Result, table
from benchmarks.sides import watch, with_streamfit
from benchmarks.vowpal_wabbit import BATCHES_A_ROUND, MICRO_BATCH
from tests.services import Kafka

MOST_SLOWER = {"linear": 1.5, "auto": 4}
HASHED = "Hashed, by hand"
# Left to itself, inference would leave out the Kafka workload's ids, none of which comes twice.
FEATURES = dict.fromkeys(clicks.NUMBERS, "number") | dict.fromkeys(clicks.IDS, "id")


def _sides(by_hand: object) -> dict[str, tuple[object, dict[str, object]]]:
    return {HASHED: (by_hand, {})} | {
        name: (f"streamfit.models:{name}", {"features": FEATURES}) for name in MOST_SLOWER
    }


def from_csv(spark: SparkSession, folder: Path, rounds: int) -> dict[str, list[float]]:
    """The sides take each round's new rows in turn. The first round is not timed, and nearly fills the id tables."""
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(with_streamfit(spark, folder / name, build, {}, label="clicked", **keys))
            for name, (build, keys) in _sides(vowpal_wabbit.build).items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for turn in range(rounds + 1):
            files = [folder / f"{turn * BATCHES_A_ROUND + each}.csv" for each in range(BATCHES_A_ROUND)]
            for file in files:
                rows = vowpal_wabbit.events(MICRO_BATCH, int(file.stem))
                csv.write_csv(rows, file, csv.WriteOptions(quoting_style="none"))
            for name, job in jobs.items():
                seconds[name].append(seconds_of(lambda job=job, files=files: job(files)))
    return {name: each[1:] for name, each in seconds.items()}


def from_kafka(spark: SparkSession, folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each side works through one backlog, in which every id is new. Its first two batches are not timed."""
    seconds = {}
    with Kafka(folder / "kafka") as kafka:
        topic = kafka.create_topic(partitions=2)
        for seed in range(rounds + 2):
            messages = clicks.events(clicks.ROWS, seed)
            for partition in (0, 1):
                kafka.produce(topic, messages[partition::2], partition)
        source = {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json"}
        for name, (build, keys) in _sides(clicks.build).items():
            settings = {"label": "clicked", "checkpoint": folder / f"kafka {name}", "metrics_port": 0, **keys}
            with streamfit.Trainer(spark, build, **settings) as trainer:
                await_batches = watch(trainer)
                trainer.attach(source=source | {"max_records_per_batch": clicks.ROWS}, trigger=0)
                seconds[name] = np.diff([each.manifest.time for each in await_batches(rounds + 2)])[1:].tolist()
    return seconds


def _table(title: str, rows: int, seconds: dict[str, list[float]]) -> str:
    lines = [[HASHED, spread([rows / each for each in seconds[HASHED]]), "", ""]]
    for name, most in MOST_SLOWER.items():
        slower = ratio(seconds[HASHED], seconds[name])
        speeds = spread([rows / each for each in seconds[name]])
        lines.append([f"`{name}`", speeds, f"{slower:.2f}", judged(slower, most, at_most=True)])
    return table([title, "Rows/s", "Times as slow", "Aim"], lines)


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    return Result(
        [
            _table("Logistic regression on clicks", MICRO_BATCH * BATCHES_A_ROUND, from_csv(spark, folder, rounds)),
            _table("Clicks on Kafka", clicks.ROWS, from_kafka(spark, folder, rounds)),
        ]
    )
