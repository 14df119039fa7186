"""`streamfit.predict` beside Spark's `predict_batch_udf`, on cached Fashion-MNIST rows with the same SavedModel."""

from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession, types

import streamfit
from benchmarks.measuring import compare, time_in_turn
from benchmarks.pages import Result
from tests import models
from tests.services import fashion


def load(path: str) -> Any:
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return lambda pixels: model.serve(pixels).numpy()


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    from pyspark.ml.functions import predict_batch_udf

    pixels, _ = fashion.load("train")
    rows = pa.table({"pixels": pa.FixedSizeListArray.from_arrays(pixels.astype("float32").ravel(), 784)})
    pq.write_table(rows, folder / "rows.parquet", row_group_size=10_000)
    frame = spark.read.parquet(str(folder / "rows.parquet")).repartition(2).cache()
    models.fashion().export(path := str(folder / "model"), verbose=False)
    result = types.ArrayType(types.FloatType())
    udf = predict_batch_udf(partial(load, path), return_type=result, batch_size=1024, input_tensor_shapes=[[784]])
    scored = {
        "streamfit": streamfit.predict(frame, path, keep=[]),
        "`predict_batch_udf`": frame.select(udf("pixels")),
    }
    sides = {name: each.write.format("noop").mode("append").save for name, each in scored.items()}
    seconds = time_in_turn(sides, rounds)
    frame.unpersist()
    return Result([compare("Scoring", len(pixels), seconds, {"`predict_batch_udf`": 1})])
