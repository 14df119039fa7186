"""`IdEmbedding` under ten times the ids, and beside hashing in the same memory."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet
from pyspark.sql import SparkSession

from benchmarks.measuring import judged, ratio, seconds_of, spread
from benchmarks.pages import Result, table
from benchmarks.sides import Job, with_streamfit
from benchmarks.streams import groceries

FIELDS = ("household_id", "store_id", "product_id")
WIDTH = 16
CAPACITY = 100_000
POPULATIONS = (500_000, 5_000_000)
ROWS = 500_000
BUDGETS_MB = (0.5, 2, 8, 32)
_ROW_BYTES = 2 * 4 * WIDTH + 1
"""A vector, its Adagrad accumulators and its mark."""


def build(rows: int, hashed: bool = False, min_count: int = 1) -> Any:
    import keras

    from streamfit.layers import IdEmbedding

    inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in FIELDS}
    ids = keras.ops.concatenate([each * len(FIELDS) + place for place, each in enumerate(inputs.values())], axis=1)
    if hashed:
        vectors = keras.layers.Embedding(rows, WIDTH, "zeros")(keras.layers.Hashing(rows)(ids))
    else:
        vectors = IdEmbedding(WIDTH, rows, min_count, embeddings_initializer="zeros")(ids)
    hidden = keras.layers.Dense(32, "relu", bias_initializer=keras.initializers.Constant(0.1))(
        keras.layers.Flatten()(vectors)
    )
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adagrad(0.05, 1e-6), "binary_crossentropy")
    return model


def capacity_within(budget: float, min_count: int) -> int:
    """The most ids whose rows, map and index fit these bytes."""

    def size(capacity: int) -> int:
        places = 2 + capacity * min(min_count, 2)
        return (capacity + 2) * _ROW_BYTES + places * 25 + 4 * (1 << (3 * places).bit_length())

    return max(each for each in range(1, int(budget / _ROW_BYTES), 10) if size(each) <= budget)


def megabytes_of_node(job: Job) -> int:
    """The program is the largest of a node's processes."""
    supervisor = psutil.Process(job.trainer._service.workers.cluster.chief.pid)
    return max(each.memory_info().rss for each in supervisor.children(recursive=True)) >> 20


def growth(spark: SparkSession, folder: Path, rounds: int) -> str:
    """Each side's three columns are drawn evenly from a third of its population each."""
    random, names = np.random.default_rng(0), [f"{each:,}" for each in POPULATIONS]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    memory: dict[str, list[int]] = {name: [] for name in names}
    with ExitStack() as stack:
        keys = {"label": "y", "options": {"rows": CAPACITY}, "xla": True}
        jobs = [
            stack.enter_context(with_streamfit(spark, folder / name, build, {"format": "parquet"}, **keys))
            for name in names
        ]
        for turn in range(rounds + 1):
            for name, population, job in zip(names, POPULATIONS, jobs, strict=True):
                columns = {field: random.integers(population // len(FIELDS), size=ROWS) for field in FIELDS}
                parquet.write_table(
                    pa.table(columns | {"y": columns[FIELDS[0]] % 2}), file := folder / f"{name}-{turn}.parquet"
                )
                seconds[name].append(seconds_of(lambda job=job, file=file: job([file])))
                memory[name].append(megabytes_of_node(job))
    slower = ratio(seconds[names[0]][1:], seconds[names[1]][1:])
    lines = [
        [name, spread([1e6 * each / ROWS for each in seconds[name][1:]], 2), memory[name][1], memory[name][-1]]
        for name in names
    ]
    lines.append(["Ratio", f"{slower:.2f}", "", f"{memory[names[1]][-1] / memory[names[0]][-1]:.2f}"])
    return table(
        [f"Ids to draw from, at a capacity of {CAPACITY:,}", "µs a row", "Node's MB, first round", "Last"], lines
    )


def against_hashing(spark: SparkSession, folder: Path) -> str:
    groceries().rows[[*FIELDS, "y"]].to_parquet(file := folder / "groceries.parquet")

    def loss(**options: Any) -> float:
        own = folder / "-".join(map(str, options.values()))
        with with_streamfit(spark, own, build, {"format": "parquet"}, label="y", options=options, xla=True) as job:
            return job([file])[-1].manifest.overall_scores["loss"]

    lines = []
    for megabytes in BUDGETS_MB:
        buckets, capacity = int(megabytes * 2**20 / _ROW_BYTES), capacity_within(megabytes * 2**20, 1)
        hashed, own = loss(rows=buckets, hashed=True), loss(rows=capacity)
        cells = [f"{buckets:,}", f"{hashed:.4f}", f"{capacity:,}", f"{own:.4f}", f"{own / hashed:.3f}"]
        lines.append([f"{megabytes:g} MB", *cells, judged(own / hashed, 1, at_most=True)])
    return table(
        ["Complete Journey", "Buckets", "Hashing's log loss", "Capacity", "`IdEmbedding`'s", "Ratio", "Aim"], lines
    )


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    return Result([growth(spark, folder, rounds), against_hashing(spark, folder)])
