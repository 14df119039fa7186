"""Many steps in one XLA call give what Keras and the plain graph give."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from streamfit import ModelError
from tests import models
from tests.learning.harness import Job
from tests.learning.reference import WORDS, assert_same_weights, built, by_name, keras_steps, rows
from tests.learning.test_guard import normalised, without_second_minibatch
from tests.learning.test_tables import train_with_deltas, wide


def finished(inputs, features, optimizer="sgd"):
    joined = layers.Concatenate()([layers.Flatten()(each) for each in features])
    model = keras.Model(inputs, layers.Dense(1)(joined))
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def from_raw_ids():
    """Every layer that runs ahead of the steps, with a large table and small ones."""
    word, ids = keras.Input((1,), dtype="string", name="word"), keras.Input((4,), dtype="int64", name="ids")
    hashing = layers.Hashing(1 << 17)
    pair = layers.Concatenate()([word, layers.Lambda(tf.strings.upper, (1,))(word)])
    text = layers.TextVectorization(vocabulary=["red", "blue"], output_sequence_length=2)
    features = [
        layers.Embedding(1 << 17, 2)(hashing(pair)),
        layers.Embedding(1 << 17, 2)(hashing(ids)),
        layers.Embedding(4, 2)(text(word)),
        layers.Embedding(6, 2)(layers.IntegerLookup(vocabulary=[1, 2, 3, 5, 8])(ids)),
        layers.Embedding(16, 2)(layers.HashedCrossing(16)((word, ids[:, :1]))),
        layers.StringLookup(vocabulary=WORDS[:4], output_mode="one_hot")(word),
    ]
    features[-1] = keras.ops.cast(features[-1], "float32")
    return finished({"word": word, "ids": ids}, features, keras.optimizers.Adagrad(0.1))


def raw_arguments(data):
    x, y, _ = by_name("word", "ids")(data)
    return x | {"word": x["word"][:, None]}, y


def plain_steps(job):
    """Counts the steps that the chief's plain graph makes from now on."""

    def count(learner):
        loop = learner._loop._fast_loop
        learner.plain_steps, plain = [], loop._plain
        loop._plain = lambda columns, plan, first: (learner.plain_steps.append(first), plain(columns, plan, first))[1]

    assert job.ask(lambda learner: learner._loop.xla_obstacle) is None
    job.ask(count)
    return lambda: job.ask(lambda learner: learner.plain_steps)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_of_raw_ids_matches_keras(nodes, workers):
    data, model = rows(45), built(from_raw_ids)
    job = Job(nodes(workers), from_raw_ids, data, xla=True)
    assert job.choose_loop(data).xla

    report = job.train(data, [13, 32], xla=True)

    keras_steps(model, data, raw_arguments)
    assert_same_weights(job.state(), model)
    assert (report.trained, report.steps, len(report.step_losses)) == (45, 6, 6)


def dropping():
    x = keras.Input((3,), name="x")
    model = keras.Model(x, layers.Dense(1)(layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(8)(x)))))
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(("workers", "sync_every"), [(1, 1), (2, 3)])
def test_the_bits_depend_on_the_rows_alone(nodes, workers, sync_every):
    data = rows(2500)  # more than one chunk
    job = Job(nodes(workers), dropping, data, deterministic=True, sync_every=sync_every)
    assert job.choose_loop(data).xla
    start = job.state()
    first, state = job.train(data, xla=True), job.state()

    job = Job(nodes(workers), dropping, data, deterministic=True, sync_every=sync_every)
    job.load(start)
    again = job.train(data, [2500] if workers > 1 else [5, 1030, 64, 1401], xla=True)

    assert job.state() == state
    assert (again.scores, again.step_losses) == (first.scores, first.step_losses)


def test_only_a_short_minibatch_is_left_to_the_plain_graph_and_nothing_compiles_again(nodes):
    job = Job(nodes(1), models.network, rows(1))
    left = plain_steps(job)

    trained = [job.train(rows(count), xla=True).trained for count in (8, 3, 67, 2000)]

    assert (trained, left()) == ([8, 3, 67, 2000], [0, 8])

    def program(learner, number):
        """Any argument that XLA takes for a constant is part of this text, and causes a compilation for each value."""
        compiled = learner._loop._compiled
        chunk = [tf.fill(each.shape, tf.cast(number, each.dtype)) for each in compiled.specs(compiled.capacity)]
        return compiled.many_steps[8].experimental_get_compiler_ir(chunk, number, number)("hlo")

    assert job.ask(partial(program, number=1)) == job.ask(partial(program, number=2))


@pytest.mark.parametrize(("workers", "sync_every", "batch_size"), [(1, 1, 8), (2, 1, 7), (2, 2, 7)])
def test_scores_and_weights_are_those_of_the_plain_graph(nodes, workers, sync_every, batch_size):
    data = rows(75)
    data["y"][20] = 1e30
    job = Job(nodes(workers), normalised, data, sync_every=sync_every, batch_size=batch_size)
    start = job.state()
    fast, weights = job.train(data, [9, 1, 1, 64], xla=True), job.state().weights

    job.load(start)
    plain = job.train(data, [9, 1, 1, 64])

    assert job.ask(lambda learner: learner._loop.xla_obstacle) is None
    assert (fast.trained, fast.skipped, fast.steps) == (plain.trained, plain.skipped, plain.steps)
    assert fast.skipped > 0
    assert fast.scores == pytest.approx(plain.scores, rel=1e-4)
    np.testing.assert_allclose(fast.step_losses, plain.step_losses, rtol=1e-3)
    for found, wanted in zip(weights, job.state().weights, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def two_outputs():
    x = keras.Input((3,), name="x")
    model = keras.Model(x, {name: layers.Dense(1, name=name)(x) for name in ("y", "w")})
    model.compile("sgd", {"y": "mse", "w": "mae"})
    return model


@pytest.mark.parametrize("xla", [True, False])
def test_the_outputs_losses_add_up_although_the_last_minibatch_is_short(nodes, xla):
    data = rows(19)

    scores = Job(nodes(1), two_outputs, data, label=["y", "w"]).train(data, xla=xla).scores

    assert scores["y_loss"] + scores["w_loss"] == pytest.approx(scores["loss"], rel=1e-5)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0], 2 * data[1]))


def with_own_step():
    model = OwnStep([keras.Input((3,), name="x"), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("builder", [partial(wide, "Adagrad"), with_own_step], ids=["table", "own-step"])
def test_a_dropped_step_leaves_no_trace(nodes, builder):
    data = rows(24)
    data["y"][9], data["ids"][9] = 1e30, 100
    job = Job(nodes(1), builder, data)
    start, left = job.state(), plain_steps(job)
    report, poisoned = job.train(data, xla=True), job.delta(1)

    job.load(start)
    clean = job.train(without_second_minibatch(data), xla=True)

    assert (report.trained, report.skipped, report.steps, left()) == (16, 8, 2, [1])
    assert (poisoned, report.scores) == (job.delta(1), clean.scores)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_large_tables_get_the_plain_graphs_updates_and_deltas(nodes, optimizer):
    job = Job(nodes(1), partial(wide, optimizer), rows(1), lazy_adam=optimizer == "Adam")
    start, left = job.state(), plain_steps(job)
    train_with_deltas(job)
    expected = job.state().weights

    job.load(start)
    train_with_deltas(job, xla=True)

    assert left() == [2, 2]
    for found, wanted in zip(job.state().weights, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_snapshot_and_a_trial_are_kept_apart_from_steps_in_place(nodes):
    job = Job(nodes(1), partial(wide, "Adagrad"), rows(1))
    job.state()
    untouched = job.delta(1)
    assert job.choose_loop(rows(16)).is_timed
    assert job.delta(1) == untouched
    job.train(rows(16), xla=True)

    def freeze(learner):
        learner.frozen = learner.freeze()["model"]
        return {key: each.copy() for key, each in learner.frozen.items()}

    frozen = job.ask(freeze)
    job.train(rows(16), xla=True)

    np.testing.assert_equal(job.ask(lambda learner: learner.frozen), frozen)
    assert not all(map(np.array_equal, frozen.values(), job.ask(freeze).values()))


def with_word(encode, size=8):
    word, x = keras.Input((1,), dtype="string", name="word"), keras.Input((3,), name="x")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(size, 2)(encode(word)))
    return finished({"word": word, "x": x}, [pooled, x])


def hashed(word, before=None, bins=8):
    return layers.Hashing(bins)(layers.Lambda(before, (1,))(word) if before else word)


def picked(word):
    return layers.Lambda(lambda ids: tf.gather(tf.range(8), ids), (1,))(hashed(word, bins=10_000))


@pytest.mark.parametrize(("workers", "encode"), [(1, picked), (2, partial(hashed, bins=10_000))])
def test_an_id_outside_its_table_is_an_error_as_without_xla(nodes, workers, encode):
    job = Job(nodes(workers), partial(with_word, encode), rows(1))
    assert job.ask(lambda learner: learner._loop.xla_obstacle) is None

    with pytest.raises(ModelError, match=r"not in \[0, 8\)"):
        job.train(rows(16), xla=True)


@pytest.mark.parametrize(
    ("encode", "reason"),
    [
        (lambda word: layers.TextVectorization(vocabulary=["red"])(word), "Set its `output_sequence_length`"),
        (partial(hashed, before=lambda word: tf.roll(word, 1, 0)), "passes through the operation Roll"),
        (partial(hashed, before=lambda word: tf.concat([word[1:], word[:1]], 0)), "the operation ConcatV2"),
        (partial(hashed, before=lambda word: word[::-1]), "the operation StridedSlice"),
        (
            lambda word: layers.Lambda(lambda ids: tf.slice(ids, [0, 0 * ids[0, 0]], [-1, 1]), (1,))(hashed(word)),
            "slice",
        ),
        (lambda word: layers.Lambda(tf.strings.length, (1,))(word), "XLA lacks the operation StringLength"),
    ],
    ids=[
        "text-of-any-length",
        "rows-that-mix",
        "rows-that-shift",
        "rows-reversed",
        "slice-that-moves",
        "missing-operation",
    ],
)
def test_a_model_that_xla_cannot_take_trains_without_it_and_says_why(nodes, encode, reason):
    data, builder = rows(16), partial(with_word, encode)
    job, model = Job(nodes(1), builder, data, xla=True), built(builder)

    choice = job.choose_loop(data)
    job.train(data, xla=True)

    assert not choice.xla
    assert reason in choice.reason
    assert "\n" not in choice.reason
    keras_steps(model, data, by_name("word", "x"))
    assert_same_weights(job.state(), model)


def test_a_shape_that_depends_on_the_values_is_not_compiled_for_each_step_of_several_workers(nodes):
    def count(ids):
        return tf.reduce_sum(tf.sequence_mask(ids, dtype=tf.int64), -1)

    job = Job(nodes(2), partial(with_word, lambda word: layers.Lambda(count, (1,))(hashed(word))), rows(1), xla=True)

    assert not job.choose_loop(rows(8)).xla


def convolving():
    x = keras.Input((3,), name="x")
    return finished(x, [layers.Conv1D(2, 2)(layers.Reshape((3, 1))(x)), x])


def test_a_choice_that_must_repeat_is_not_timed(nodes):
    choices = [
        Job(nodes(1), convolving, rows(1), deterministic=deterministic).choose_loop(rows(8), timed)
        for deterministic, timed in ((True, True), (False, False))
    ]

    assert [each.xla for each in choices] == [False, False]
    assert "convolutions" in choices[0].reason
    assert "this job's timed trial" in choices[1].reason
