"""Feeds a CSV file to a traced train step, as a TensorFlowOnSpark user would. It saves no checkpoint."""

import sys

from epochs import train_on_order
from pyspark import SparkContext
from tensorflowonspark import TFCluster, TFNode


def train(_, ctx):
    import numpy as np
    import tensorflow as tf

    from tests import models

    model, feed = models.fashion(), TFNode.DataFeed(ctx.mgr)
    specs = [tf.TensorSpec([None, 784]), tf.TensorSpec([None])]
    step = tf.function(lambda x, y: model.train_step((x, y)), input_signature=specs)
    while not feed.should_stop():
        if batch := feed.next_batch(64):
            rows = np.stack(batch).astype("float32")
            step(rows[:, 1:], rows[:, 0])


def parse(line):
    import numpy as np

    return np.fromstring(line, np.uint8, sep=",")


if __name__ == "__main__":
    sc = SparkContext.getOrCreate()
    rows = sc.textFile(sys.argv[1]).map(parse).coalesce(1)  # each partition ends with a wait of up to a second
    cluster = TFCluster.run(sc, train, {}, 1, 0, input_mode=TFCluster.InputMode.SPARK)
    train_on_order(cluster, rows, sys.argv[2])
