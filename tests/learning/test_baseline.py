"""The loss of predicting the label's running mean, against its closed form under each kind of loss."""

from functools import partial

import keras
import numpy as np
import pytest

from tests.learning.harness import Job
from tests.learning.local import LocalJob, compiled

ROWS = 400
DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(ROWS, 3)).astype("float32")
NUMBER = DRAW.normal(50, 4, ROWS).astype("float32")
YES = (DRAW.random(ROWS) < 0.2).astype("float32")
CLASS = DRAW.choice(4, ROWS, p=[0.6, 0.2, 0.1, 0.1])
COUNT = DRAW.poisson(20, ROWS).astype("float32")


def entropy(labels):
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return -np.sum(shares * np.log(shares))


def one_output(units, activation, loss, **options):
    x = keras.Input((3,), name="x")
    model = keras.Model(x, keras.layers.Dense(units, activation)(x))
    model.compile("adam", getattr(keras.losses, loss)(**options))
    return model


def two_outputs():
    x = keras.Input((3,), name="x")
    outputs = {"price": keras.layers.Dense(1)(x), "late": keras.layers.Dense(1, "sigmoid")(x)}
    model = keras.Model(x, outputs)
    model.compile("adam", {"price": "mse", "late": "binary_crossentropy"}, loss_weights={"price": 0.1, "late": 5.0})
    return model


def noisy_loss():
    def noisy(label, output):
        return keras.ops.square(label - output + keras.random.normal(()))

    model = one_output(1, None, "MeanSquaredError")
    model.compile("adam", noisy)
    return model


@pytest.mark.parametrize(
    ("builder", "labels", "expected"),
    [
        (partial(one_output, 1, None, "MeanSquaredError"), {"y": NUMBER}, [NUMBER.var(), 0]),
        (partial(one_output, 1, None, "MeanSquaredError", reduction="sum"), {"y": NUMBER}, [8 * NUMBER.var(), 0]),
        (partial(one_output, 1, None, "MeanAbsoluteError"), {"y": 0 * NUMBER}, [1, 0]),
        (partial(one_output, 1, None, "BinaryCrossentropy", from_logits=True), {"y": YES}, [entropy(YES), 0]),
        (partial(one_output, 4, "softmax", "SparseCategoricalCrossentropy"), {"y": CLASS}, [entropy(CLASS), 0]),
        (
            partial(one_output, 4, None, "CategoricalCrossentropy", from_logits=True),
            {"y": np.eye(4, dtype="float32")[CLASS]},
            [entropy(CLASS), 0],
        ),
        (
            partial(one_output, 1, "softplus", "Poisson"),
            {"y": COUNT},
            [COUNT.mean() * (1 - np.log(COUNT.mean())), np.mean(COUNT * (1 - np.log(COUNT)))],
        ),
        (two_outputs, {"price": NUMBER, "late": YES}, [0.1 * NUMBER.var() + 5 * entropy(YES), 0]),
    ],
    ids=["mse", "summed", "constant label", "logits", "classes", "one-hot logits", "below zero", "two outputs"],
)
def test_the_baseline_is_the_models_own_loss_for_the_labels_mean(nodes, builder, labels, expected):
    data = {"x": X, **labels}

    report = Job(nodes(1), builder, data, label=list(labels)).train(data)

    assert report.baseline == pytest.approx(expected, rel=1e-3)


def test_a_loss_that_draws_random_numbers_has_no_baseline_and_is_not_made_to_draw_more(nodes):
    data = {"x": X, "y": NUMBER}
    job = Job(nodes(1), noisy_loss, data)
    start = job.state()
    assert job.train(data, splits=[200, 200]).baseline is None
    in_two_runs = job.state()

    job.load(start)
    job.train(data)

    assert job.state() == in_two_runs


def test_it_follows_sample_weights_with_inputs_of_varying_length_and_changes_no_bit_of_the_state():
    def pooled():
        ids = keras.Input((None,), dtype="int32", name="ids")
        hidden = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(9, 4)(ids))
        return compiled(ids, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(hidden)))

    records = [{"ids": [1] * (1 + row % 4), "y": float(row % 3), "w": 2.0} for row in range(60)]
    measured = LocalJob(pooled, records, weight="w")
    assert measured.train(records).baseline == pytest.approx([2 * np.var([0, 1, 2]), 0])
    state = measured.state()

    plain = LocalJob(pooled, records, weight="w")
    plain.learner._baseline.add = lambda _: None
    plain.train(records)

    assert plain.state() == state
