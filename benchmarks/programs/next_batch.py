"""Times `next_batch` over cached rows of 784 integers. It runs unchanged on TensorFlowOnSpark and on streamfit."""

import sys

from epochs import train_on_order
from pyspark import SparkContext
from tensorflowonspark import TFCluster, TFNode


def drain(_, ctx):
    feed = TFNode.DataFeed(ctx.mgr)
    while not feed.should_stop():
        feed.next_batch(64)


if __name__ == "__main__":
    sc = SparkContext.getOrCreate()
    rows = sc.textFile(sys.argv[1], 2).map(lambda line: list(map(int, line.split(",")[1:]))).cache()
    rows.count()
    cluster = TFCluster.run(sc, drain, {}, 2, 0, input_mode=TFCluster.InputMode.SPARK)
    train_on_order(cluster, rows, sys.argv[2])
