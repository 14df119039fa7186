"""Every kind of Keras model trains as Keras would train it, and can be exported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from streamfit import ConfigError, InputError
from streamfit.serving.export_process import export
from tests.learning.harness import Job
from tests.learning.reference import WORDS, assert_same_weights, built, by_name, keras_steps, only, rows, tensor
from tests.support import write_parts


def sequential():
    model = keras.Sequential([layers.Dense(4, "relu"), layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class ByName(keras.Model):
    def __init__(self):
        super().__init__()
        self.lookup = layers.StringLookup(vocabulary=WORDS[:4].tolist())
        self.embed = layers.Embedding(5, 2)
        self.out = layers.Dense(1)

    def call(self, inputs):
        word = keras.ops.reshape(self.embed(self.lookup(inputs["word"])), (-1, 2))
        return self.out(keras.ops.concatenate([word, inputs["x"]], axis=1))


def subclassed():
    def worst_error(y, guess):
        return keras.ops.max(keras.ops.abs(y - guess), axis=-1)

    model = ByName()
    model.compile("adam", lambda y, guess: keras.ops.log1p(keras.ops.square(y - guess)), metrics=[worst_error])
    return model


def two_outputs():
    x = keras.Input((3,), name="x")
    model = keras.Model(x, [layers.Dense(1, name="y")(x), layers.Dense(3, "softmax", name="kind")(x)])
    model.compile("sgd", ["mse", "sparse_categorical_crossentropy"], loss_weights=[1.0, 3.0])
    return model


class OwnStep(keras.Sequential):
    """Climbs the gradient, which no bypass of `train_step` would."""

    def train_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x))
        self.optimizer.apply([-each for each in tape.gradient(loss, self.trainable_weights)], self.trainable_weights)
        return {"loss": loss}


def own_step(kind=OwnStep):
    model = kind([keras.Input((3,), name="x"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


class Branching(OwnStep):
    """Under `tf.function`, a step may branch on a tensor, as it may in `fit`."""

    @tf.function
    def train_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        if tf.shape(x)[0] < 8:
            y *= 2
        return super().train_step((x, y))


def branching():
    return own_step(Branching)


def test_a_sequential_model_without_an_input_gets_its_columns_side_by_side(nodes):
    data = rows(20)
    columns = {name: data["x"][:, index] for index, name in enumerate("abc")} | only(data, "kind")
    job, model = Job(nodes(2), sequential, columns, label="kind"), built(sequential)
    model.build((None, 3))

    report = job.train(columns)

    steps = keras_steps(model, data, by_name("x", label="kind"))
    assert_same_weights(job.state(), model)
    assert report.scores["accuracy"] == pytest.approx(np.average([s["accuracy"] for s in steps], weights=[8, 8, 4]))


def test_a_subclassed_model_takes_strings_and_vectors_by_name_and_exports(nodes, tmp_path):
    data = only(rows(16), "x", "word", "y")
    shaped = data | {"word": data["word"][:, None], "y": data["y"][:, None]}
    job, model = Job(nodes(2), subclassed, data), built(subclassed)

    report = job.train(data)

    steps = keras_steps(model, shaped, by_name("x", "word"))
    assert_same_weights(job.state(), model)
    assert report.scores["worst_error"] == pytest.approx(np.mean([s["worst_error"] for s in steps]), rel=1e-4)
    export(job.builder, job.settings, job.record, write_parts(job.state().parts, tmp_path), tmp_path / "saved", {})
    inputs = {name: tensor(shaped[name]) for name in ("x", "word")}
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(saved.serve(inputs), model(inputs), atol=1e-5)


def test_labels_are_matched_with_outputs_by_name(nodes):
    data = rows(12)
    job, model = Job(nodes(2), two_outputs, data, label=["kind", "y"]), built(two_outputs)

    job.train(data)

    keras_steps(model, data, lambda part: (tensor(part["x"]), [tensor(part["y"]), tensor(part["kind"])]))
    assert_same_weights(job.state(), model)


@pytest.mark.parametrize("builder", [own_step, branching])
def test_a_models_own_train_step_is_what_runs(nodes, builder):
    data = rows(20)
    job, model = Job(nodes(1), builder, data), built(builder)

    job.train(data)

    keras_steps(model, data, by_name("x"))
    assert_same_weights(job.state(), model)


def test_an_own_train_step_is_refused_where_gradients_must_be_combined(nodes):
    with pytest.raises(ConfigError, match=r"own train_step.*sync_every > 1"):
        Job(nodes(2), own_step, rows(1))


def test_sync_every_averages_the_change_that_each_worker_made_alone(nodes):
    data = rows(32)
    job, expected = Job(nodes(2), own_step, data, sync_every=2), built(own_step)

    job.train(data)

    for start in (0, 16):
        before, afters = expected.get_weights(), []
        for rank in range(2):
            expected.set_weights(before)
            share = {name: values[start + rank : start + 16 : 2] for name, values in data.items()}
            keras_steps(expected, share, by_name("x"), batch_size=4)
            afters.append(expected.get_weights())
        expected.set_weights([np.mean(pair, axis=0) for pair in zip(*afters, strict=True)])
    assert_same_weights(job.state(), expected)


def test_an_input_that_cannot_be_joined_from_the_columns_names_them(nodes):
    with pytest.raises(InputError, match=r"x, ids.*holds vectors.*`inputs`"):
        Job(nodes(1), sequential, only(rows(1), "x", "ids", "kind"), label="kind")
