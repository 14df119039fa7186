"""Learns from dropped files of `label,p0,...,p783` through a parameter server, with checkpoints on a Hadoop path."""

import argparse

from pyspark import SparkContext
from pyspark.streaming import StreamingContext
from tensorflowonspark import TFCluster, TFNode


def main_fun(args, ctx):
    import numpy as np
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    cluster, server = ctx.start_cluster_server()
    if ctx.job_name == "ps":
        server.join()

    here, is_chief = f"/job:{ctx.job_name}/task:{ctx.task_index}", ctx.job_name == "chief"
    with tf.device(tf.train.replica_device_setter(worker_device=here, cluster=cluster)):
        images, labels = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int64, [None])
        weights, bias = tf.Variable(tf.zeros([784, 10]), name="weights"), tf.Variable(tf.zeros([10]), name="bias")
        logits = tf.matmul(images / 255, weights) + bias
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
        step = tf.train.get_or_create_global_step()
        learn = tf.train.AdamOptimizer(0.003).minimize(loss, global_step=step)
    print(f"The weights are on {weights.device}")
    with tf.device(here):  # or the parameter server would write to a disk of its own
        saver = tf.train.Saver(save_relative_paths=True)

    feed = TFNode.DataFeed(ctx.mgr)
    with tf.train.MonitoredTrainingSession(
        server.target,
        is_chief,
        checkpoint_dir=ctx.synced_dir(args.model_dir) if is_chief else None,
        scaffold=tf.train.Scaffold(saver=saver),
        save_checkpoint_secs=60,
        save_summaries_steps=None,
    ) as session:
        while not feed.should_stop():
            if batch := feed.next_batch(args.batch_size):
                rows = np.array(batch)
                _, done = session.run([learn, step], {images: rows[:, 1:], labels: rows[:, 0]})
                if args.steps and done >= args.steps:
                    feed.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--drops", required=True)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--cluster_size", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--steps", type=int, help="stop the stream at this step")
    args = parser.parse_args()

    sc = SparkContext.getOrCreate()
    ssc = StreamingContext(sc, 1)
    rows = ssc.textFileStream(args.drops).map(lambda line: list(map(int, line.split(","))))
    mode = TFCluster.InputMode.SPARK
    cluster = TFCluster.run(sc, main_fun, args, args.cluster_size, num_ps=1, input_mode=mode, master_node="chief")
    cluster.train(rows, feed_timeout=86400)
    ssc.start()
    print("Streaming. To stop: stop_streaming.py", *cluster.cluster_meta["server_addr"], flush=True)
    cluster.shutdown(ssc)
