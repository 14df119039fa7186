"""Writes Fashion-MNIST as gzipped CSV of images and of labels, and as TFRecords."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession
from tensorflowonspark import dfutil

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--source", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--partitions", type=int, default=3)
    parser.add_argument("--output", required=True)
    args = parser.parse_args()

    def read(name, header):
        return np.frombuffer(gzip.decompress(Path(args.source, name).read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)[: args.rows].tolist()
    labels = read("train-labels-idx1-ubyte.gz", 8)[: args.rows].tolist()

    spark = SparkSession.builder.getOrCreate()
    rows = spark.sparkContext.parallelize(list(zip(images, labels, strict=True)), args.partitions)
    codec = "org.apache.hadoop.io.compress.GzipCodec"
    rows.map(lambda row: ",".join(map(str, row[0]))).saveAsTextFile(f"{args.output}/images", codec)
    rows.map(lambda row: str(row[1])).saveAsTextFile(f"{args.output}/labels", codec)
    frame = spark.createDataFrame(rows, "image array<int>, label int", verifySchema=False)
    dfutil.saveAsTFRecords(frame, f"{args.output}/tfrecords")
