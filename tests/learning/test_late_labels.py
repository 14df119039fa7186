"""What the nodes do for late labels, and calibration, held against Keras itself."""

import keras
import numpy as np
import pytest

import streamfit
from streamfit.learning.late_labels import require_fit
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.schema import LateLabels
from streamfit.protocol.training import Predicted
from tests.learning.local import LocalJob, assert_same_model, compiled

ROWS = 8
RANDOM = np.random.default_rng(0)
X, Y, Z = RANDOM.normal(size=(ROWS, 3)).astype("float32"), np.arange(ROWS) % 3 == 0, RANDOM.normal(size=ROWS)


def records(**more):
    columns = {"x": X.tolist(), "y": Y.astype(int).tolist(), "z": Z.tolist()} | {k: list(v) for k, v in more.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def two_outputs():
    x = keras.Input((3,), name="x")
    outputs = {"y": keras.layers.Dense(1)(x), "z": keras.layers.Dense(1)(x)}
    losses = {"y": keras.losses.BinaryCrossentropy(from_logits=True), "z": "mse"}
    return compiled(x, outputs, losses, loss_weights={"y": 1, "z": 0.5}, metrics={"z": ["mae"]})


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


@pytest.mark.parametrize("xla", [False, True])
def test_each_output_learns_by_its_own_weights_and_a_negative_by_the_chance_that_it_is_real(xla):
    job = LocalJob(two_outputs, records(), late=LateLabels(True, ("y",)), label=["y", "z"], weight="w")
    reference, is_click, common = job._build(), (np.arange(ROWS) < 6).astype(float), np.linspace(1, 2, ROWS)
    p = sigmoid(np.ravel(reference(X)["y"]))
    weights = {"y": common * is_click * np.where(Y, 1, (1 - p) / (1 - p + 0.6 * p)), "z": common * (1 - is_click)}
    reference.train_on_batch(X, {"y": Y[:, None] * 1.0, "z": Z[:, None]}, sample_weight=weights)

    made = {"(weight of y)": is_click, "(weight of z)": 1 - is_click, "(late share of y)": [0.6] * ROWS}
    job.train(records(w=common, **made), xla)

    assert_same_model(job.model, reference)


def test_kept_predictions_get_the_scores_of_the_model_that_made_them_each_output_on_its_own_rows():
    job = LocalJob(two_outputs, records(), late=LateLabels(True), label=["y", "z"])
    reference, ones = job._build(), np.ones(ROWS)
    predicted = job.learner.predict([X, *[np.zeros(ROWS)] * 4])
    job.model.set_weights([each + 1 for each in job.model.get_weights()])
    of_y = reference.evaluate(X, {"y": Y[:, None] * 1.0, "z": Z[:, None]}, return_dict=True, verbose=0)["y_loss"]
    errors = np.ravel(reference(X)["z"])[:5] - Z[:5]
    calibration = sigmoid(np.ravel(reference(X)["y"])).mean() / Y.mean()

    first = job.learner.assess({"y": Predicted(Y * 1.0, predicted["y"], ones)})
    job.load(job.state())
    second = job.learner.assess({"z": Predicted(Z[:5], predicted["z"][:5], ones[:5])})

    assert first.scores == first.overall == pytest.approx({"y_loss": of_y, "y_calibration": calibration}, rel=1e-5)
    assert first.honest_losses == []
    of_z = {"z_loss": np.mean(errors**2), "z_mae": np.abs(errors).mean(), "loss": of_y + 0.5 * np.mean(errors**2)}
    assert second.scores == pytest.approx(of_z, rel=1e-5)
    assert second.overall == pytest.approx(first.scores | of_z, rel=1e-5)
    assert np.ravel(second.honest_losses) == pytest.approx([5 * of_z["loss"], 5], rel=1e-5)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def yes_or_no(kind):
    units, activation, loss = (
        (2, "softmax", "sparse_categorical_crossentropy") if kind == "softmax" else (1, "sigmoid", "bce")
    )
    model = (OwnStep if kind == "own step" else keras.Sequential)(
        [keras.Input((3,), name="x"), keras.layers.Dense(units, activation)]
    )
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize(("kind", "xla"), [("sigmoid", True), ("softmax", False), ("own step", False)])
def test_any_yes_or_no_output_has_a_calibration(kind, xla):
    weights = np.linspace(1, 2, ROWS)
    job = LocalJob(lambda: yes_or_no(kind), records(), weight="w")
    wanted = np.average(np.asarray(job.model(X))[:, -1], weights=weights) / np.average(Y, weights=weights)

    scored, trained = job.score(records(w=weights)), job.train(records(w=weights), xla)

    assert [scored.scores["calibration"], trained.overall["calibration"]] == pytest.approx([wanted] * 2, rel=1e-5)
    assert list(trained.label_counts.values()) == [(3, ROWS, 3 / ROWS)]
    assert "calibration" in trained.metric_names


def test_a_label_that_only_fills_its_place_leaves_a_ready_made_models_scale_alone():
    rows = [{"a": 1.5 * each, "y": each % 2, "z": 100.5 + each} for each in range(ROWS)]
    job = LocalJob(streamfit.models.linear, rows, late=LateLabels(True), label=["y", "z"])

    job.train([*rows[:4], *(each | {"z": 0, "(weight of z)": 0} for each in rows[4:])])

    assert job.model.get_layer("predict_z").scaler.moments()[0].numpy() == pytest.approx([102])


@pytest.mark.parametrize(
    ("builder", "label", "corrected", "message"),
    [
        (two_outputs, ["y", "z"], "z", "only a yes-or-no label can be corrected, and the loss of 'z' is mean_squared"),
        (lambda: yes_or_no("own step"), "y", "y", "cannot have a train_step"),
    ],
)
def test_a_model_that_wait_cannot_correct_is_refused(builder, label, corrected, message):
    job = LocalJob(builder, records(), late=LateLabels(True, (corrected,)), label=label)

    with pytest.raises(ConfigError, match=message):
        require_fit(job.model, job.signature, job.learner.outputs)
