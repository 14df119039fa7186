"""Throughput with late labels, beside that for the same rows with their labels in them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv
from pyspark.sql import SparkSession

import streamfit
from benchmarks import vowpal_wabbit
from benchmarks.measuring import judged, ratio, spread
from benchmarks.pages import Result, table
from benchmarks.ready_made import FEATURES
from benchmarks.vowpal_wabbit import MICRO_BATCH

AIM = 0.5
UNTIMED = 5
START = 1_700_000_000
RATE = 1000
"""Events in a second of their own time."""
JOIN = {"key": "id", "time": "time", "window": "5m", "default": 0}
MODELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Hashed, by hand": (vowpal_wabbit.build, {}),
    **{
        f"`{name}`": (f"streamfit.models:{name}", {"features": FEATURES | {"id": "ignore", "time": "ignore"}})
        for name in ("linear", "auto")
    },
}


class TwoStreams:
    """Writes each batch of rows whole, and apart as events and as the clicks that have come by its end."""

    def __init__(self, folder: Path, mean_delay: float) -> None:
        self._folder, self._mean_delay = folder, mean_delay
        self._rows, self._files = 0, 0
        self._coming = pa.table({"id": pa.array([], pa.string()), "time": pa.array([], pa.float64())})

    def write(self, rows: pa.Table, whole: bool = True) -> None:
        numbers = np.arange(self._rows, self._rows + len(rows))
        rows = rows.append_column("id", pa.array(numbers).cast(pa.string())).append_column(
            "time", [START + numbers / RATE]
        )
        clicks = rows.filter(rows["clicked"].to_numpy() > 0).select(["id", "time"])
        delays = np.random.default_rng(self._files).exponential(self._mean_delay, len(clicks))
        clicks = clicks.set_column(1, "time", [(clicks["time"].to_numpy() + delays).round(3)])
        coming = pa.concat_tables([self._coming, clicks]).sort_by("time")
        self._rows, self._files = self._rows + len(rows), self._files + 1
        come = int(np.searchsorted(coming["time"].to_numpy(), START + self._rows / RATE))
        tables, self._coming = [rows.drop_columns("clicked"), coming[:come], *[rows] * whole], coming[come:]
        files = [self._folder / name / f"{self._files}.csv" for name in ("events", "labels", "whole")[: len(tables)]]
        for each, file in reversed(list(zip(tables, files, strict=True))):  # labels come before their events
            file.parent.mkdir(parents=True, exist_ok=True)
            csv.write_csv(each, staged := self._folder / "staged", csv.WriteOptions(quoting_style="none"))
            staged.rename(file)


def paced(trainer: streamfit.Trainer, **attached: Any) -> list[float]:
    """Works through a backlog, and returns the seconds from each commit of events to the next, but for the first."""
    times: list[float] = []
    trainer._state.observers.append(lambda done: done.manifest.batch_rows.read and times.append(done.manifest.time))
    with trainer:
        trainer.attach(**attached, until_idle=True)
        trainer.await_termination()
        if (rows := trainer.status()["rows"])["trained"] + rows["waiting"] != rows["read"]:
            raise RuntimeError(f"Not every row was trained or is waiting: {rows}")
    return np.diff(times[UNTIMED - 1 :]).tolist()


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    """Each side works through the same backlog. Its first batches fill the window, and are not timed."""
    streams, lines = TwoStreams(folder, mean_delay=45), []
    for seed in range(UNTIMED + 2 * rounds):
        streams.write(vowpal_wabbit.events(MICRO_BATCH, seed))
    events, whole = ({"path": folder / name, "max_files_per_batch": 1, "order": "path"} for name in ("events", "whole"))
    labels = {"path": folder / "labels"} | JOIN
    sides = [
        {"source": whole},
        {"source": events, "labels": labels},
        {"source": events, "labels": labels | {"wait": "1m"}},
    ]
    for number, (name, (build, settings)) in enumerate(MODELS.items()):
        labelled, joined, waiting = (
            paced(
                streamfit.Trainer(
                    spark, build, label="clicked", checkpoint=folder / f"{number}-{place}", metrics_port=0, **settings
                ),
                **side,
            )
            for place, side in enumerate(sides)
        )
        speeds = [spread([MICRO_BATCH / each for each in side]) for side in (labelled, joined)]
        gain = ratio(joined, labelled)
        lines.append([name, *speeds, f"{gain:.2f}", judged(gain, AIM), f"{ratio(waiting, labelled):.2f}"])
    return Result(
        [table(["Model", "Labelled, rows/s", "Joined, events/s", "Ratio", "Aim", "Ratio with `wait`"], lines)]
    )
