"""Logistic regression on hashed click ids, from CSV files, beside Vowpal Wabbit on the same rows in its own format."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from pyspark.sql import SparkSession

from benchmarks.clicks import IDS, NUMBERS
from benchmarks.measuring import compare, headline, seconds_of
from benchmarks.pages import Result, table
from benchmarks.sides import phases, with_streamfit

BITS = 22
MICRO_BATCH = 100_000
BATCHES_A_ROUND = 3
VW = "Vowpal Wabbit"
_CARDINALITIES = np.geomspace(10, 10_000_000, len(IDS))
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def build() -> Any:
    import keras
    from keras import layers, ops

    numbers = {name: keras.Input((1,), name=name) for name in NUMBERS}
    words = {name: keras.Input((1,), dtype="string", name=name) for name in IDS}
    ids = layers.Hashing(1 << BITS)(layers.Concatenate()(list(words.values())))
    weights = layers.Embedding(1 << BITS, 1, embeddings_initializer="zeros")(ids)
    linear = layers.Dense(1, kernel_initializer="zeros")(layers.Concatenate()(list(numbers.values())))
    model = keras.Model(numbers | words, layers.Activation("sigmoid")(ops.sum(weights, axis=1) + linear))
    model.compile(keras.optimizers.Adagrad(0.05, initial_accumulator_value=1e-5), "binary_crossentropy")
    return model


def events(count: int, seed: int) -> pa.Table:
    """Each field has ten to ten million ids, drawn by Zipf's law. The label follows one logistic rule for all seeds."""
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(len(NUMBERS), count)).round(3)
    ranks = ((_CARDINALITIES[:, None] + 1) ** random.random((len(IDS), count))).astype(np.uint32)
    ids = _scrambled(ranks * np.uint32(len(IDS)) + np.arange(len(IDS), dtype=np.uint32)[:, None])
    logits = np.linspace(-0.3, 0.3, len(NUMBERS)) @ numbers + (ids / 2**32 - 0.5).sum(axis=0) - 1.5
    columns = {"clicked": (logits > random.logistic(size=count)).astype(np.int32)}
    columns |= zip(NUMBERS, numbers, strict=True)
    columns |= zip(IDS, map(_in_hex, ids), strict=True)
    return pa.table(columns)


def _scrambled(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        values = values * np.uint32(0x9E3779B1)
        values ^= values >> 15
    return values


def _in_hex(values: np.ndarray) -> pa.Array:
    digits = _HEX[values[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
    return pa.array(digits.view("S8").ravel()).cast(pa.string())


def write_round(folder: Path, seeds: Sequence[int]) -> tuple[list[Path], Path]:
    """Writes a CSV file for each seed, and one file of the same rows as `-1 |n 0:0.3 1:-1.2 |c 68fd1e64 80e26c9b`."""
    ours, theirs = [folder / f"{seed}.csv" for seed in seeds], folder / f"{seeds[0]}.vw"
    with theirs.open("wb") as text:
        for seed, file in zip(seeds, ours, strict=True):
            rows = events(MICRO_BATCH, seed)
            csv.write_csv(rows, file, csv.WriteOptions(quoting_style="none"))
            label = pc.if_else(pc.equal(rows["clicked"], 1), "1", "-1")
            numbers = [
                pc.binary_join_element_wise(str(index), rows[name].cast(pa.string()), ":")
                for index, name in enumerate(NUMBERS)
            ]
            lines = pc.binary_join_element_wise(label, "|n", *numbers, "|c", *(rows[name] for name in IDS), " ")
            text.write("\n".join([*lines.to_pylist(), ""]).encode())
    return ours, theirs


def with_vowpal_wabbit(file: Path, model: Path) -> tuple[float, float]:
    """Goes on from `model`, and returns the seconds and the progressive loss. Loading and saving are not timed."""
    from vowpalwabbit import Workspace

    start = ["-i", str(model)] if model.exists() else ["--adaptive", "-b", str(BITS)]
    # With `-d`, the constructor would run the file too.
    options = [str(file), *start, "--loss_function", "logistic", "-l", "0.05", "-f", str(model), "--quiet"]
    with Workspace(arg_list=options) as workspace:
        seconds = seconds_of(workspace.run_parser)
        if (rows := workspace.get_weighted_examples()) != MICRO_BATCH * BATCHES_A_ROUND:
            raise RuntimeError(f"Vowpal Wabbit learned {rows} rows")
        return seconds, workspace.get_sum_loss() / rows


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    """Each round has new rows, so that the losses are of rows not seen before. The first round is not timed."""
    ours, theirs, batches = [], [], []
    with with_streamfit(spark, folder / "ours", build, {}, label="clicked", batch_size=256) as feed:
        for turn in range(rounds + 1):
            files, text = write_round(folder, range(turn * BATCHES_A_ROUND, (turn + 1) * BATCHES_A_ROUND))
            seconds = seconds_of(lambda files=files: batches.extend(feed(files)))
            ours.append((seconds, statistics.mean(each.manifest.scores["loss"] for each in batches[-len(files) :])))
            theirs.append(with_vowpal_wabbit(text, folder / "model.vw"))
    sides, rows = {"streamfit": ours, VW: theirs}, MICRO_BATCH * BATCHES_A_ROUND
    times = {name: [seconds for seconds, _ in turns[1:]] for name, turns in sides.items()}
    rate = pc.mean(events(MICRO_BATCH, 0)["clicked"]).as_py()
    losses = [[name, f"{turns[0][1]:.4f}", f"{turns[-1][1]:.4f}"] for name, turns in sides.items()]
    losses.append(["Predicting the click rate", *[f"{-rate * np.log(rate) - (1 - rate) * np.log(1 - rate):.4f}"] * 2])
    tables = [
        compare("Logistic regression on clicks", rows, times, {VW: 0.5}),
        table(["Progressive log loss", f"The first {rows:,} rows", f"The last {rows:,}"], losses),
        phases({"streamfit": batches[BATCHES_A_ROUND:]}),
    ]
    return Result(tables, headline(rows, times, {VW: VW}))
