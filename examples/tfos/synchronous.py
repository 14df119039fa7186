"""Trains one model with all-reduce: fed by Spark from CSV or TFRecords, or reading TFRecords itself."""

import argparse

from pyspark import SparkContext
from tensorflowonspark import TFCluster, compat, dfutil


def network(keras):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((784,), name="image"), *layers])


def fed_by_spark(args, ctx):
    """Keras 3's `fit` fails under this strategy, so the step is written out."""
    import keras
    import numpy as np
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = network(keras), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)

    def learn(images, labels):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(labels, model(images), from_logits=True)
            loss = tf.reduce_sum(losses) / (args.batch_size * ctx.num_workers)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    @tf.function(input_signature=[tf.TensorSpec([None, 784]), tf.TensorSpec([None], tf.int64)])
    def step(images, labels):
        strategy.run(learn, (images, labels))

    # Every worker gets the same number of batches, so none is left waiting in an all-reduce.
    for batch in ctx.get_data_feed().synchronous_batches(args.batch_size):
        images, labels = zip(*batch, strict=True)
        step(np.array(images, "float32"), np.array(labels))

    plain = network(keras)
    plain.set_weights(model.get_weights())
    compat.export_saved_model(plain, ctx.absolute_path(args.export_dir), ctx.job_name == "chief")


def reading_by_itself(args, ctx):
    """With tf-keras, which is Keras 2, `fit` works as it used to."""
    import tensorflow as tf
    import tf_keras as keras

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    features = {"image": tf.io.FixedLenFeature([784], tf.int64), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(records):
        parsed = tf.io.parse_example(records, features)
        return tf.cast(parsed["image"], tf.float32), parsed["label"]

    files = sorted(tf.io.gfile.glob(ctx.synced_dir(f"{args.data}/tfrecords") + "/part-*"))
    options = tf.data.Options()
    compat.disable_auto_shard(options)
    mine = tf.data.TFRecordDataset(files).shard(ctx.num_workers, ctx.executor_id).repeat()
    dataset = mine.batch(args.batch_size * ctx.num_workers).map(parse).with_options(options)
    with strategy.scope():
        model = network(keras)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(dataset, epochs=args.epochs, steps_per_epoch=args.steps_per_epoch, verbose=2)
    compat.export_saved_model(model, ctx.absolute_path(args.export_dir), ctx.job_name == "chief")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--input", choices=("csv", "tfrecords", "tensorflow"), default="csv")
    parser.add_argument("--data", required=True, help="the output of prepare.py")
    parser.add_argument("--export_dir", required=True)
    parser.add_argument("--cluster_size", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=32, help="for each worker")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps_per_epoch", type=int, default=900, help="for --input tensorflow")
    args = parser.parse_args()
    sc = SparkContext.getOrCreate()

    if args.input == "tensorflow":
        cluster = TFCluster.run(sc, reading_by_itself, args, args.cluster_size, num_ps=0, master_node="chief")
    else:
        if args.input == "csv":
            images = sc.textFile(f"{args.data}/images").map(lambda line: list(map(int, line.split(","))))
            rows = images.zip(sc.textFile(f"{args.data}/labels").map(int))
        else:
            examples = dfutil.readTFRecords(sc, f"{args.data}/tfrecords").mapPartitions(dfutil.fromTFExample)
            rows = examples.map(lambda row: (row.image, row.label))
        mode = TFCluster.InputMode.SPARK
        cluster = TFCluster.run(sc, fed_by_spark, args, args.cluster_size, 0, input_mode=mode, master_node="chief")
        cluster.train(rows, args.epochs)
    cluster.shutdown()
