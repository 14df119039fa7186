"""`streamfit.predict`."""

import json
import uuid

import numpy as np
import pytest

import streamfit
from streamfit.serving.versions import Versions
from streamfit_connectors.filesystems.locations import open_folder
from tests.integration.harness import drop, store_at
from tests.support import wait_until


def test_scores_equal_the_keras_models_and_rows_are_checked_as_in_training(
    spark, make_trainer, drops, tmp_path, caplog
):
    import keras
    import tensorflow as tf

    def build():
        import keras

        inputs = {"Word": keras.Input((), dtype="string"), "size": keras.Input((1,)), "x": keras.Input((2,))}
        word = keras.layers.Embedding(8, 2)(keras.layers.Hashing(8)(inputs["Word"]))
        joined = keras.layers.Concatenate()([word, inputs["size"], inputs["x"]])
        model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(joined))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    drop(drops, "a.json", '{"Word": "a", "size": 1, "x": [1, 2], "y": 2}\n')
    trainer = make_trainer(build, fill={"size": 7})
    trainer.attach(source={"path": drops, "format": "json"}, until_idle=True)
    trainer.await_termination()
    for name in ("model", "model.keras"):
        trainer.export(tmp_path / name)
    rows = [
        (0, "a", 1.0, [0.5, 2.0]),
        (1, "b", 2.0, [1.0]),
        (2, "größe", None, [3.0, -1.0]),
        (3, None, 1.0, [0.0, 0.0]),
    ]
    frame = spark.createDataFrame(rows, "id int, word string, size double, x array<double>").coalesce(1)

    scored = streamfit.predict(frame, tmp_path / "model", batch_size=1).collect()

    inputs = {"Word": ["a", "größe"], "size": [[1.0], [7.0]], "x": [[0.5, 2], [3, -1]]}
    expected = keras.saving.load_model(tmp_path / "model.keras")({key: tf.constant(inputs[key]) for key in inputs})
    np.testing.assert_allclose([scored[0].prediction, scored[2].prediction], expected, rtol=1e-6)
    assert [tuple(row)[:4] for row in scored] == rows
    assert [row.prediction is None for row in scored] == [bool(row.prediction_error) for row in scored] == [0, 1, 0, 1]
    assert "has no column" not in caplog.text
    streamfit.predict(frame.drop("size"), tmp_path / "model")
    assert "The input has no column size" in caplog.text
    with pytest.raises(streamfit.InputError, match="reads x, and the DataFrame has id, word, size"):
        streamfit.predict(frame.drop("x"), tmp_path / "model")
    with pytest.raises(streamfit.ConfigError, match="export to a directory"):
        streamfit.predict(frame, tmp_path / "model.keras")
    with pytest.raises(streamfit.ConfigError, match="no SavedModel"):
        streamfit.predict(frame, drops)


@pytest.mark.long
def test_lists_and_awkward_names_train_publish_and_score_and_their_classes_keep_their_order(
    spark, train_backlog, drops, checkpoint, tmp_path
):
    def build():
        import keras

        inputs = {"Unit Price": keras.Input((1,)), "user.recent": keras.Input((None,), dtype="int32")}
        recent = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(9, 2)(inputs["user.recent"]))
        joined = keras.layers.Concatenate()([inputs["Unit Price"], recent])
        outputs = {"pet": keras.layers.Dense(2, "softmax")(joined), "Größe": keras.layers.Dense(1)(joined)}
        model = keras.Model(inputs, outputs)
        model.compile(keras.optimizers.SGD(0.2), {"pet": "sparse_categorical_crossentropy", "Größe": "mse"})
        return model

    lists = [[1], [], None, [0, 2, 8, 4]]
    records = [{"Unit Price": 0, "user": {"recent": each}, "pet": "dog", "Größe": 3} for each in lists] * 50
    drop(drops, "a.json", "".join(json.dumps(each) + "\n" for each in records))
    settings = {"label": ["pet", "Größe"], "classes": {"pet": ["cat", "dog"]}, "fill": {"user": {"recent": []}}}

    status = train_backlog(build, {"format": "json"}, batch_size=4, publish=tmp_path / "published", **settings)

    assert status["rows"]["trained"] == 200
    frame = spark.createDataFrame([(0, (each,)) for each in lists], "`Unit Price` int, user struct<recent: array<int>>")
    for row in streamfit.predict(frame.coalesce(1), tmp_path / "published").collect():
        assert row.prediction["Größe"] == pytest.approx(3, abs=0.1)
        assert row.prediction["pet"][1] > 0.9
    commit = store_at(checkpoint).head().sequence
    with pytest.raises(streamfit.ConfigError, match="classes of 'pet': were cat, dog, are now dog, cat"):
        train_backlog(build, {"format": "json"}, **settings | {"classes": {"pet": ["dog", "cat"]}})
    assert store_at(checkpoint).head().sequence == commit


def test_a_stream_takes_up_a_new_version_on_hdfs_and_each_row_names_its_own(spark, hdfs, drops, tmp_path):
    import keras

    def publish(factor, version):
        x = keras.Input((), name="x")
        keras.Model(x, x * factor).export(tmp_path / str(version), verbose=False)
        versions.add(tmp_path / str(version), version)

    def score_a_row():
        drop(drops, uuid.uuid4().hex, "3\n")
        query.processAllAvailable()
        return seen[-1]

    versions, seen = Versions(open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext)), []
    publish(2, version=9)
    scored = streamfit.predict(spark.readStream.schema("x float").csv(str(drops)), versions.folder.uri, keep=[])
    query = scored.writeStream.foreachBatch(lambda frame, _: seen.extend(map(tuple, frame.collect()))).start()
    try:
        assert score_a_row() == (6, 9, None)
        publish(5, version=10)
        wait_until(lambda: score_a_row() == (15, 10, None))
    finally:
        query.stop()

    assert set(seen) == {(6, 9, None), (15, 10, None)}
