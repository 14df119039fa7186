"""Writes `label,prediction` for each line of `label,p0,...,p783` that is dropped."""

import argparse

from pyspark import SparkContext
from pyspark.streaming import StreamingContext
from tensorflowonspark import TFCluster, TFNode


def main_fun(args, ctx):
    import numpy as np
    import tensorflow as tf

    model = tf.saved_model.load(ctx.synced_dir(args.export_dir))
    feed = TFNode.DataFeed(ctx.mgr, train_mode=False)
    while not feed.should_stop():
        if batch := feed.next_batch(256):
            rows = np.array(batch)
            guesses = np.argmax(model.serve(rows[:, 1:].astype("float32")), axis=1)
            feed.batch_results([f"{label},{guess}" for label, guess in zip(rows[:, 0], guesses, strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--drops", required=True)
    parser.add_argument("--export_dir", required=True)
    parser.add_argument("--output", required=True, help="each batch's time is added to this")
    parser.add_argument("--cluster_size", type=int, default=2)
    args = parser.parse_args()

    sc = SparkContext.getOrCreate()
    ssc = StreamingContext(sc, 1)
    rows = ssc.textFileStream(args.drops).map(lambda line: list(map(int, line.split(","))))
    cluster = TFCluster.run(sc, main_fun, args, args.cluster_size, num_ps=0, input_mode=TFCluster.InputMode.SPARK)
    cluster.inference(rows).saveAsTextFiles(args.output)
    ssc.start()
    print("Streaming. To stop: stop_streaming.py", *cluster.cluster_meta["server_addr"], flush=True)
    cluster.shutdown(ssc)
