import numpy as np
import pytest
import tensorflow as tf

from streamfit_connectors.records.contract import Column
from tests.unit.records.reading import read

COLUMNS = [
    Column("id", "int64"),
    Column("x", "float32", (2,)),
    Column("city", "string"),
    Column("image", "float32", (2, 2, 1)),
]


def serialize(row):
    example = tf.train.Example()
    feature = example.features.feature
    feature["id"].int64_list.value.append(row["id"])
    feature["x"].float_list.value.extend(row["x"])
    feature["city"].bytes_list.value.append(row["city"].encode())
    png = tf.io.encode_png(np.array(row["image"], np.uint8).reshape(2, 2, 1))
    feature["image"].bytes_list.value.append(png.numpy())
    return example.SerializeToString()


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_files_that_tensorflow_writes_are_decoded(tmp_path, compression):
    rows = [{"id": -(n**9), "x": [n / 4, -1], "city": "Köln", "image": [n, 1, 2, 255]} for n in range(100)]
    path = tmp_path / "a.tfrecord"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(serialize(row))
    result = read(path.read_bytes(), COLUMNS, format="tfrecord")
    assert (result.rows, result.rejects) == (rows, [])
