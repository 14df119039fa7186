"""A program as it was written for TensorFlowOnSpark 2.2.5."""

from pyspark import SparkContext
from tensorflowonspark import TFCluster


def square(args, ctx):
    from tensorflowonspark import TFNode

    feed = TFNode.DataFeed(ctx.mgr, False)
    while not feed.should_stop():
        batch = feed.next_batch(batch_size=10)
        if len(batch) > 0:
            feed.batch_results([row[0] ** 2 for row in batch])


if __name__ == "__main__":
    sc = SparkContext.getOrCreate()
    cluster = TFCluster.run(sc, square, tf_args={}, num_executors=2, num_ps=0, input_mode=TFCluster.InputMode.SPARK)
    squares = cluster.inference(sc.parallelize([[number] for number in range(1000)], 10)).collect()
    cluster.shutdown()
    print("Squares:", squares, flush=True)
