"""Recovers the weights of a linear function with TFEstimator, and applies them with TFModel, in a Spark ML Pipeline."""

import argparse

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession
from tensorflowonspark import compat
from tensorflowonspark.pipeline import TFEstimator


def main_fun(args, ctx):
    import keras

    model = keras.Sequential([keras.Input((2,), name="x"), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.2), "mse")
    feed = ctx.get_data_feed(input_mapping=args.input_mapping)
    while not feed.should_stop():
        batch = feed.next_batch(args.batch_size)
        if batch["x"]:
            model.train_on_batch(np.array([each.toArray() for each in batch["x"]]), np.array(batch["y"]))
    compat.export_saved_model(model, ctx.absolute_path(args.export_dir), ctx.job_name == "chief")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--export_dir", required=True)
    parser.add_argument("--cluster_size", type=int, default=2)
    args = parser.parse_args()

    spark = SparkSession.builder.getOrCreate()
    points = np.random.default_rng(0).normal(size=(1000, 2)).tolist()
    train = spark.createDataFrame([(a, b, 3.14 * a + 1.618 * b) for a, b in points], ["a", "b", "label"])

    estimator = TFEstimator(main_fun, args).setInputMapping({"features": "x", "label": "y"})
    estimator.setClusterSize(args.cluster_size).setExportDir(args.export_dir).setBatchSize(20).setEpochs(2)
    fitted = Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), estimator]).fit(train)

    fitted.stages[-1].setInputMapping({"features": "x"}).setOutputMapping({"dense": "guess"})
    units = spark.createDataFrame([(1.0, 0.0), (0.0, 1.0)], ["a", "b"])
    print("Weights:", *(f"{row.guess[0]:.3f}" for row in fitted.transform(units).collect()), flush=True)
