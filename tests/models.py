"""Builders that nodes import. Keras is imported inside them, so that a test's own process can do without."""

import os
import time
from functools import partial
from pathlib import Path

TALLY_SIZE = 50_000


def tally(size=TALLY_SIZE, on_step=None):
    """Each weight ends as minus the number of times that its id was trained."""
    import keras
    import tensorflow as tf

    class Hook(keras.layers.Layer):
        def call(self, ids):
            def hook(values):
                on_step(values)
                return values

            return tf.ensure_shape(tf.numpy_function(hook, [ids], ids.dtype), ids.shape)

        def compute_output_spec(self, ids):
            return keras.KerasTensor(ids.shape, ids.dtype)

    class Total(keras.losses.Loss):
        def call(self, _, output):
            return output

    ids = keras.Input((), dtype="int32", name="id")
    model = keras.Model({"id": ids}, keras.layers.Embedding(size, 1, "zeros")(Hook()(ids) if on_step else ids))
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def pass_gate(folder, _):
    """While `hold` exists no step ends, and each waiting node leaves a file named by its process id.

    While `slow` exists, each step takes a quarter of a second.
    """
    if Path(folder, "slow").exists():
        time.sleep(0.25)
    while Path(folder, "hold").exists():
        Path(folder, f"waiting-{os.getpid()}").touch()
        time.sleep(0.02)


def gated_tally(folder):
    return tally(on_step=partial(pass_gate, folder))


def network(dropout=0.0, width=8):
    import keras

    inputs = keras.Input((3,), name="x")
    hidden = keras.layers.Dense(width, activation="tanh", kernel_regularizer="l2")(inputs)
    if dropout:
        hidden = keras.layers.Dropout(dropout)(keras.layers.BatchNormalization()(hidden))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    return model


def tally_and_network(size=300_000):
    """Beside the tally, a network with dropout, whose bits depend on every row's place and on the random state.

    The tally is large enough for commits to be deltas.
    """
    import keras

    class Both(keras.losses.Loss):
        def call(self, y, output):
            return output[:, 0] + 0.001 * keras.ops.square(output[:, 1] - keras.ops.ravel(y))

    ids, x = keras.Input((), dtype="int32", name="id"), keras.Input((3,), name="x")
    guess = keras.layers.Dense(1)(keras.layers.Dropout(0.2)(keras.layers.Dense(8, activation="tanh")(x)))
    output = keras.layers.Concatenate()([keras.layers.Embedding(size, 1, "zeros")(ids), guess])
    model = keras.Model({"id": ids, "x": x}, output)
    model.compile(keras.optimizers.SGD(1.0), Both(reduction="sum"))
    return model


def fashion():
    import keras

    model = keras.Sequential(
        [
            keras.Input((784,), name="pixels"),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def classifier():
    import keras

    x = keras.Input((3,), name="x")
    model = keras.Model(x, keras.layers.Dense(1, "sigmoid")(keras.layers.BatchNormalization(momentum=0.5)(x)))
    model.compile(keras.optimizers.SGD(0.3), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def tally_and_adam(on_step):
    """A large embedding and a network with dropout, for `lazy_adam`. The weight "seen" counts each id's steps."""
    import keras
    import tensorflow as tf

    class Count(keras.layers.Layer):
        def build(self, _):
            self.seen = self.add_weight((1000,), "zeros", trainable=False, name="seen")

        def call(self, inputs, training=False):
            ids, passed = inputs
            if training:
                tf.numpy_function(on_step, [ids], [])
                self.seen.assign_add(tf.reduce_sum(tf.one_hot(ids, 1000), 0))
            return passed

    ids, items = (keras.Input((), dtype="int32", name=name) for name in ("id", "item"))
    hidden = keras.layers.Dense(8, activation="tanh")(keras.layers.Embedding(70_000, 4)(items))
    output = Count()([ids, keras.layers.Dense(1)(keras.layers.Dropout(0.2)(hidden))])
    model = keras.Model({"id": ids, "item": items}, output)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model
