"""The cost of a micro-batch with ten times as many events waiting, at the same rate of arrival."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyspark.sql import SparkSession

from benchmarks.joining import JOIN, RATE, TwoStreams
from benchmarks.measuring import judged, spread
from benchmarks.pages import Result, table
from tests.integration.harness import Job, nodes_among, store_at

MICRO_BATCH, FILLING_BATCH = 50_000, 250_000
WINDOWS_KEPT = 3
MOST_TIME, MOST_MEMORY = 2, 1.2
FEATURES = {"user": "id", "ad": "id", "price": "number", "id": "ignore", "time": "ignore"}


def events(count: int, seed: int) -> pa.Table:
    random = np.random.default_rng(seed)
    user, ad, price = random.integers(10_000, size=count), random.integers(300, size=count), random.random(count)
    clicked = (random.random(count) < 0.05 + 0.1 * (ad % 2)).astype(int)
    return pa.table({"user": user, "ad": ad, "price": price.round(3), "clicked": clicked})


class Side(ExitStack):
    """A job in processes of its own, whose window holds so many events."""

    def __init__(self, folder: Path, waiting: int) -> None:
        super().__init__()
        self.waiting, self._streams, self._sent = waiting, TwoStreams(folder, mean_delay=waiting / RATE / 7), 0
        for name in ("events", "labels"):
            (folder / name).mkdir(parents=True)
        sections = {
            "model": {"label": "clicked", "batch_size": 256, "xla": "auto"},
            "features": FEATURES,
            "source": {"path": "events", "trigger": "20ms"},
            "labels": {"path": "labels"} | JOIN | {"window": waiting / RATE, "tolerance": 1},
        }
        self._job = self.enter_context(Job(folder, "streamfit.models:linear", **sections))
        self._store, self._run = store_at(self._job.checkpoint), self._job.start()
        self._watched: list[psutil.Process] = []
        self.peaks = [0, 0]
        """The resident MB of the driver's Python and of the node, in the timed batches."""
        self.seconds: list[float] = []

    def fill(self, count: float) -> None:
        while self._sent < count:
            self._feed(FILLING_BATCH)
        node = max(nodes_among(self._run.family()), key=lambda each: each.memory_info().rss)  # its program
        self._watched = [psutil.Process(self._run.process.pid), node]

    def time_batches(self, count: int) -> None:
        self.seconds += [self._feed(MICRO_BATCH) for _ in range(count)]

    def line(self) -> list[str]:
        head = self._store.head()
        stored = sum(each.size for each in head.join.files()) >> 20
        times = [f"{1000 * statistics.mean(self.seconds):,.0f}", spread([1000 * each for each in self.seconds])]
        return [f"{head.rows.waiting:,}", *times, *(f"{each:,}" for each in (*self.peaks, stored))]

    def _feed(self, count: int) -> float:
        self._streams.write(events(count, self._sent), whole=False)
        self._sent, started = self._sent + count, time.perf_counter()
        while not (head := self._store.head()) or head.rows.read < self._sent:
            if self._run.process.poll() is not None:
                raise RuntimeError(self._run.output)
            for place, process in enumerate(self._watched):
                self.peaks[place] = max(self.peaks[place], process.memory_info().rss >> 20)
            time.sleep(0.02)
        return time.perf_counter() - started


def run(_: SparkSession, folder: Path, rounds: int, fewer: int = 1_000_000) -> Result:
    with Side(folder / "few", fewer) as few, Side(folder / "many", 10 * fewer) as many:
        for side in (few, many):  # both as long, since a young process has yet to reach its usual memory
            side.fill((WINDOWS_KEPT + 0.2) * many.waiting)
        for side in (few, many) * rounds:
            side.time_batches(16)
        slower = statistics.mean(many.seconds) / statistics.mean(few.seconds)
        larger = [after / before for before, after in zip(few.peaks, many.peaks, strict=True)]
        verdicts = [judged(each, MOST_MEMORY, at_most=True) for each in larger]
        lines = [
            few.line(),
            many.line(),
            ["Ratio", f"{slower:.2f}", "", *(f"{each:.2f}" for each in larger), ""],
            ["Aim", judged(slower, MOST_TIME, at_most=True), "", *verdicts, ""],
        ]
    header = ["Waiting events", "Mean ms a batch", "Median (range)", "Driver's peak, MB", "Node's", "Stored, MB"]
    return Result([table(header, lines)])
