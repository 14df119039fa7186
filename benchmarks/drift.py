"""The drift detector's false alarms on a steady stream, and its delay on one whose labels shift."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks.measuring import spread
from benchmarks.pages import Result, table
from benchmarks.sides import with_streamfit

FEATURES = 8
SPELL = 256 * 300
STEADY_SPELLS = 100
SHIFTS = 12
TURNS = (15, 30, 90)


def build() -> Any:
    import keras

    model = keras.Sequential([keras.Input((FEATURES,), name="x"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    return model


class Alarms(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[int] = []

    def emit(self, record: logging.LogRecord) -> None:
        found = re.findall(r"drift: .*?, ([\d,]+) rows into the stream", record.getMessage())
        self.rows += [int(each.replace(",", "")) for each in found]


def alarms_on(spark: SparkSession, folder: Path, angles: list[int]) -> list[int]:
    """In each spell, labels follow a logistic rule whose direction lies at that angle."""
    random, alarms, logger = np.random.default_rng(0), Alarms(), logging.getLogger("streamfit")
    logger.addHandler(alarms)
    with with_streamfit(spark, folder, build, {"format": "parquet"}, label="y") as feed:
        for number, angle in enumerate(np.radians(angles)):
            x = random.normal(size=(SPELL, FEATURES)).astype("float32")
            y = 3 * (np.cos(angle) * x[:, 0] + np.sin(angle) * x[:, 1]) > random.logistic(size=SPELL)
            rows = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": y})
            pq.write_table(rows, file := folder / f"{number}.parquet", use_dictionary=False)
            feed([file])
    logger.removeHandler(alarms)
    return alarms.rows


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    false = alarms_on(spark, folder / "steady", [0] * STEADY_SPELLS)
    lines = []
    for turn in TURNS:
        rows = alarms_on(spark, folder / str(turn), [0] + [turn * shift for shift in range(SHIFTS + 1)])
        starts = [SPELL * (2 + shift) for shift in range(SHIFTS)]
        delays = [min(found) - at for at in starts if (found := [each for each in rows if at < each <= at + SPELL])]
        lines.append([f"{turn} degrees", f"{len(delays)} of {SHIFTS}", spread(delays) if delays else ""])
    steady = table(["Steady rows", "False alarms"], [[f"{STEADY_SPELLS * SPELL:,}", len(false)]])
    return Result([steady, table(["The rule turns by", "Shifts found", "Delay in rows"], lines)])
