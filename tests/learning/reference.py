"""Sample rows, and what plain Keras makes of them."""

import keras
import numpy as np
import tensorflow as tf

from tests.learning.harness import cut, length

WORDS = np.array(["red", "green", "blue", "größe", "other"])


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 3))
    return {
        "x": x,
        "ids": random.integers(0, 12, (count, 4)),
        "word": random.choice(WORDS, count),
        "y": x @ [1.0, -2.0, 0.5],
        "kind": random.integers(0, 3, count),
        "w": random.uniform(0.1, 3, count),
    }


def only(data, *names):
    return {name: data[name] for name in names}


def tensor(values):
    return tf.constant(values.astype(np.float32) if values.dtype.kind == "f" else values)


def by_name(*names, label="y", weight=None):
    def arguments(data):
        inputs = {name: tensor(data[name]) for name in names}
        x = inputs if len(names) > 1 else inputs[names[0]]
        return x, label and tensor(data[label]), weight and tensor(data[weight])

    return arguments


def built(builder, seed=0):
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    model = builder()
    model.run_eagerly = True  # quicker than tracing, for a few steps
    return model


def keras_steps(model, data, arguments, batch_size=8):
    """Returns the scores of each step."""
    starts = range(0, length(data), batch_size)
    return [model.train_on_batch(*arguments(cut(data, at, at + batch_size)), return_dict=True) for at in starts]


def assert_same_weights(state, model, tolerance=2e-5):
    for found, expected in zip(state.weights, model.weights, strict=True):
        np.testing.assert_allclose(found, expected.numpy(), rtol=tolerance, atol=tolerance, err_msg=expected.path)
