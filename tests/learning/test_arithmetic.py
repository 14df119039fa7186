"""Any number of workers makes the update that `train_on_batch` makes."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from streamfit import ConfigError
from tests import models
from tests.learning.harness import Job
from tests.learning.reference import assert_same_weights, built, by_name, keras_steps, rows


def dense(reduction, activity_penalty="l2"):
    x = keras.Input((3,), name="x")
    hidden = layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer=activity_penalty)(x)
    model = keras.Model(x, layers.Dense(1, bias_regularizer="l1")(hidden))
    # Unlike Adam, SGD shows a gradient of the wrong scale.
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), keras.losses.MeanSquaredError(reduction=reduction))
    return model


def embeddings(optimizer, penalty=None):
    inputs = {"x": keras.Input((3,), name="x"), "ids": keras.Input((4,), dtype="int32", name="ids")}
    wide = layers.Embedding(12, 40, embeddings_regularizer=penalty)(inputs["ids"])
    narrow = layers.Embedding(12, 1)(inputs["ids"])
    joined = layers.Concatenate()([layers.Flatten()(wide), layers.Flatten()(narrow), inputs["x"]])
    model = keras.Model(inputs, layers.Dense(1)(joined))
    model.compile(keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.02}}), "mse")
    return model


def masked():
    ids = keras.Input((4,), dtype="int32", name="ids")
    hidden = layers.Dense(4, kernel_regularizer="l2")(layers.Embedding(12, 3, mask_zero=True)(ids))
    model = keras.Model(ids, layers.Dense(12, "softmax")(hidden))
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    return model


def check_against_keras(nodes, builder, arguments, scores_match=True, **keywords):
    """The second batch leaves a remainder of one row, and the third has fewer rows than there are workers."""
    job = Job(nodes, builder, rows(1), **keywords)
    model = built(builder)
    for seed, splits in enumerate([[13, 0, 7, 1], [17], [1]]):
        data = rows(sum(splits), seed)
        report = job.train(data, splits)
        losses = [step["loss"] for step in keras_steps(model, data, arguments)]
        sizes = np.diff([*range(0, sum(splits), 8), sum(splits)])
        assert_same_weights(job.state(), model)
        assert (report.trained, report.skipped, report.steps) == (sum(splits), 0, len(losses))
        assert [count for _, count in report.step_losses] == sizes.tolist()
        assert not scores_match or report.scores["loss"] == pytest.approx(np.average(losses, weights=sizes), rel=1e-4)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_weighted_and_regularised_losses_match_keras(nodes, workers, reduction):
    check_against_keras(nodes(workers), partial(dense, reduction), by_name("x", weight="w"), weight="w")


@pytest.mark.parametrize("workers", [1, 3])
def test_a_loss_that_is_averaged_by_its_sample_weights_matches_keras(nodes, workers):
    builder = partial(dense, "mean_with_sample_weight", None)
    check_against_keras(nodes(workers), builder, by_name("x", weight="w"), scores_match=workers == 1, weight="w")


def test_penalties_that_are_averaged_otherwise_than_the_loss_are_refused_on_several_workers(nodes):
    job = Job(nodes(2), partial(dense, "mean_with_sample_weight"), rows(1), weight="w")

    with pytest.raises(ConfigError, match="Set workers = 1 or sync_every > 1"):
        job.train(rows(8))


@pytest.mark.parametrize(("workers", "optimizer"), [(1, "Adam"), (2, "Adagrad"), (2, "SGD"), (3, "Adam")])
def test_embeddings_match_keras(nodes, workers, optimizer):
    check_against_keras(nodes(workers), partial(embeddings, optimizer), by_name("x", "ids"))


def test_a_regularised_embedding_matches_keras(nodes):
    check_against_keras(nodes(2), partial(embeddings, "Adam", "l2"), by_name("x", "ids"))


def test_a_masked_sequence_loss_matches_keras(nodes):
    check_against_keras(nodes(2), masked, by_name("ids", label="ids"), label="ids")


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_uneven_splits_train_each_row_once(nodes, workers):
    data = {"id": np.arange(1007), "y": np.zeros(1007)}
    job = Job(nodes(workers), partial(models.tally, 1100), data, batch_size=32)
    report = job.train(data, [1000, 7, 0])
    assert (report.trained, report.steps) == (1007, 32)
    assert job.state().weights[0].ravel().tolist() == [-1] * 1007 + [0] * 93
