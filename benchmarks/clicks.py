"""Click events as JSON on Kafka: 13 numbers and 26 string ids, hashed into one embedding that Adagrad trains."""

import json
import queue
import time
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

import streamfit
from benchmarks.csv_drops import HAND
from benchmarks.measuring import compare, headline
from benchmarks.pages import Result
from benchmarks.sides import phases, watch
from tests.services import Kafka

ROWS = 30_000
NUMBERS = [f"n{number}" for number in range(13)]
IDS = [f"c{number}" for number in range(26)]


def build(table_rows: int = 1 << 20) -> Any:
    import keras
    from keras import layers, ops

    numbers = {name: keras.Input((1,), name=name) for name in NUMBERS}
    words = {name: keras.Input((1,), dtype="string", name=name) for name in IDS}
    ids = layers.Hashing(table_rows)(layers.Concatenate()(list(words.values())))
    features = ops.concatenate([layers.Flatten()(layers.Embedding(table_rows, 16)(ids)), *numbers.values()], axis=1)
    model = keras.Model(numbers | words, layers.Dense(1, "sigmoid")(layers.Dense(64, "relu")(features)))
    model.compile(keras.optimizers.Adagrad(0.05), "binary_crossentropy")
    return model


def with_table_per_field(table_rows: int = 1 << 16) -> Any:
    import keras
    from keras import layers

    numbers = {name: keras.Input((1,), name=name) for name in NUMBERS}
    words = {name: keras.Input((1,), dtype="string", name=name) for name in IDS}
    vectors = [layers.Embedding(table_rows, 16)(layers.Hashing(table_rows)(each)) for each in words.values()]
    features = layers.Concatenate()([*(layers.Flatten()(each) for each in vectors), *numbers.values()])
    model = keras.Model(numbers | words, layers.Dense(1, "sigmoid")(layers.Dense(64, "relu")(features)))
    model.compile(keras.optimizers.Adagrad(0.05), "binary_crossentropy")
    return model


def events(count: int, seed: int = 0) -> list[bytes]:
    """Ids are drawn evenly from a billion, which touches as many rows as can be."""
    random = np.random.default_rng(seed)
    numbers, ids = (
        random.normal(size=(count, 13)).round(3).tolist(),
        random.integers(1 << 30, size=(count, 26)).tolist(),
    )
    records = (
        dict(zip(NUMBERS, row, strict=True)) | {name: f"{each:08x}" for name, each in zip(IDS, words, strict=True)}
        for row, words in zip(numbers, ids, strict=True)
    )
    return [json.dumps(record | {"clicked": int(record["n0"] > 1)}).encode() for record in records]


def by_hand(spark: SparkSession, kafka: Kafka, topic: str, folder: Path, batches: int) -> list[float]:
    import tensorflow as tf

    model, ends = build(), queue.SimpleQueue[float]()

    def on_batch(frame: DataFrame, number: int) -> None:
        rows = frame.toPandas()
        if number == 0:  # it is not timed, and these are enough to trace the step
            rows = rows.head(1000)
        inputs = {name: tf.constant(rows[[name]].to_numpy()) for name in (*NUMBERS, *IDS)}
        model.fit(
            tf.data.Dataset.from_tensor_slices((inputs, rows.clicked)).batch(256).prefetch(1), shuffle=False, verbose=0
        )
        model.save(folder / "model.keras")
        ends.put(time.perf_counter())

    schema = ", ".join([*(f"{name} float" for name in (*NUMBERS, "clicked")), *(f"{name} string" for name in IDS)])
    options = {"subscribe": topic, "startingOffsets": "earliest", "maxOffsetsPerTrigger": ROWS}
    stream = spark.readStream.format("kafka").option("kafka.bootstrap.servers", kafka.address).options(**options).load()
    writer = stream.selectExpr(f"inline(array(from_json(string(value), '{schema}')))").writeStream.foreachBatch(
        on_batch
    )
    writer.option("checkpointLocation", str(folder / "theirs")).trigger(availableNow=True).start().awaitTermination()
    return np.diff([ends.get_nowait() for _ in range(batches)]).tolist()


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    """Each side works through the same backlog, and its first batch is not timed."""
    with Kafka(folder / "kafka") as kafka:
        topic = kafka.create_topic(partitions=2)
        messages = events(ROWS)
        for partition in (0, 1):
            kafka.produce(topic, messages[partition::2] * (rounds + 1), partition)
        source = {
            "bootstrap_servers": kafka.address,
            "topics": [topic],
            "format": "json",
            "max_records_per_batch": ROWS,
        }
        with streamfit.Trainer(spark, build, label="clicked", checkpoint=folder / "ours", metrics_port=0) as trainer:
            await_batches = watch(trainer)
            trainer.attach(source=source, trigger=0)
            batches = await_batches(rounds + 1)
        seconds = {"streamfit": np.diff([each.manifest.time for each in batches]).tolist()}
        seconds[HAND] = by_hand(spark, kafka, topic, folder, rounds + 1)
    tables = [compare("Clicks on Kafka", ROWS, seconds, {HAND: 18}), phases({"streamfit": batches[1:]})]
    return Result(tables, headline(ROWS, seconds, {HAND: "hand-written"}))
