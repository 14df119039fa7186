"""A step that is not finite costs its minibatch, and leaves no trace in the model."""

import keras
import numpy as np
import pytest

from tests import models
from tests.learning.harness import Job
from tests.learning.reference import rows


def steep():
    model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(1)])
    model.compile("adam", lambda y, guess: keras.ops.abs(y - guess) * 1e10)
    return model


def normalised():
    x = keras.Input((3,), name="x")
    model = keras.Model(x, keras.layers.Dense(1)(keras.layers.BatchNormalization()(x)))
    model.compile("adam", "mse")
    return model


def without_second_minibatch(data):
    return {name: np.delete(values, slice(8, 16), axis=0) for name, values in data.items()}


@pytest.mark.parametrize(
    ("builder", "workers", "column", "value"),
    [(models.network, 1, "y", 1e30), (models.network, 2, "y", 1e30), (normalised, 2, "x", 1e20)],
    ids=["loss", "loss-on-one-of-two-nodes", "batch-norm-variance"],
)
def test_an_overflowing_step_is_dropped_on_every_node(nodes, builder, workers, column, value):
    data = rows(24)
    data[column][9] = value
    job = Job(nodes(workers), builder, data)
    start = job.state()

    report, poisoned = job.train(data), job.state()

    job.load(start)
    clean = job.train(without_second_minibatch(data))
    assert (report.trained, report.skipped, report.steps, report.finite) == (16, 8, 2, True)
    assert poisoned == job.state()
    assert report.scores == clean.scores


def test_a_gradient_that_overflows_only_adams_slots_is_found_by_the_careful_rerun(nodes):
    data = rows(24)
    data["x"][9] = 1e20
    job = Job(nodes(2), steep, data)
    start = job.state()
    assert not job.train(data).finite

    job.load(start)
    report = job.train(data, check_every_step=True)

    assert (report.trained, report.skipped, report.finite) == (16, 8, True)
    assert all(np.isfinite(each).all() for each in job.state().training.values())


def test_with_sync_every_only_the_node_that_overflowed_drops_its_rows(nodes):
    data = rows(24)
    data["y"][9] = 1e30
    job = Job(nodes(2), models.network, data, sync_every=2)

    report = job.train(data)

    assert (report.trained, report.skipped, report.finite) == (20, 4, True)
