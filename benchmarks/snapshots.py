"""How long a full commit of a 512 MB state pauses training, against how long the commit takes.

Each round has two batches. The first trains alone, and the second while the first is committed. What the second takes
longer counts as a pause too: it holds any copy that TensorFlow had put off, and the commit's share of the cores.
"""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pyspark.sql import SparkSession

from benchmarks import pages
from benchmarks.measuring import spread
from benchmarks.sides import with_streamfit
from streamfit.engine.batches import BatchTrainer
from tests.integration.harness import id_csv

_WIDTH = 64


def table(megabytes: int, optimizer: str = "adagrad") -> Any:
    """It is updated by the row, so TensorFlow copies it at the snapshot. Adagrad's slot is half of the state."""
    import keras

    rows = (megabytes << 20) // (4 * _WIDTH * (2 if optimizer == "adagrad" else 1))
    ids = keras.Input((), dtype="int32", name="id")
    model = keras.Model({"id": ids}, keras.layers.Dense(1)(keras.layers.Embedding(rows, _WIDTH)(ids)))
    model.compile(optimizer, "mse")
    return model


def dense(megabytes: int) -> Any:
    """TensorFlow copies it only when the next step changes it. Adam's slots are two thirds of the state."""
    import keras

    units = math.isqrt((megabytes << 20) // 12)
    layers = (keras.layers.Dense(size) for size in (units, units, 1))
    model = keras.Sequential([keras.Input((1,), name="id"), *layers])
    model.compile("adam", "mse")
    return model


@contextmanager
def timing(method: str) -> Iterator[list[float]]:
    seconds, real = [], getattr(BatchTrainer, method)

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = real(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    with patch.object(BatchTrainer, method, timed):
        yield seconds


def run(spark: SparkSession, folder: Path, rounds: int, megabytes: int = 512) -> pages.Result:
    (file := folder / "rows.csv").write_text(id_csv(range(32)))
    lines, shares = [], []
    for title, build in (("An embedding table with Adagrad", table), ("A dense network with Adam", dense)):
        with (
            patch("streamfit.engine.held_model.next_delta", lambda _: None),
            timing("train") as trains,
            timing("take_snapshot") as snapshots,
            timing("commit") as commits,
            with_streamfit(spark, folder / build.__name__, partial(build, megabytes), {}, label="y", xla=False) as feed,
        ):
            for _ in range(rounds + 1):
                feed([file, file])
        slowing = [beside - alone for alone, beside in zip(trains[2::2], trains[3::2], strict=True)]
        pause = statistics.median(snapshots[2::2]) + max(statistics.median(slowing), 0)
        cells = [spread(seconds, 2) for seconds in (snapshots[2::2], slowing, commits[2::2])]
        shares.append(pause / statistics.median(commits[2::2]))
        lines.append([title, *cells, f"{shares[-1]:.2f}"])
    header = ["State", "Snapshot, s", "Next batch slower by, s", "Commit, s", "Pauses over the commit's time"]
    return pages.Result([pages.table(header, lines)], f"{min(shares):.2f} to {max(shares):.2f} of the commit's time")
