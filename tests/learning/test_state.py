"""What is saved is all that training depends on, and graphs are traced a few times only."""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from streamfit import ConfigError
from streamfit.learning.warm_start import load_weights
from tests import models
from tests.learning.harness import Job, cut
from tests.learning.reference import built, rows


def with_rate(rate):
    model = models.network()
    model.optimizer.learning_rate = rate
    return model


@pytest.mark.parametrize(("workers", "sync_every"), [(2, 1), (2, 3)])
def test_a_new_model_that_loads_the_state_goes_on_bit_for_bit(nodes, workers, sync_every):
    def start():
        builder = partial(models.network, dropout=0.3)
        return Job(nodes(workers), builder, rows(1), sync_every=sync_every, deterministic=True)

    def second_half(job, **options):
        """The baseline's means start afresh on a new node, and are no part of the model."""
        return replace(job.train(rows(50, seed=2), **options), baseline=None), job.state()

    straight = start()
    straight.train(rows(50, seed=1))
    halfway = straight.state()
    expected = second_half(straight)

    resumed = start()
    resumed.load(halfway)

    assert second_half(resumed, splits=[50]) == expected
    assert expected[1] != halfway


def test_batches_of_1_to_300_rows_share_one_trace(nodes):
    data = rows(300)
    job = Job(nodes(1), models.network, data, batch_size=64)

    trained = sum(job.train(cut(data, 0, count)).trained for count in range(1, 301))

    assert trained == 300 * 301 // 2
    assert job.ask(lambda learner: learner.traces) == 1


def test_xla_gives_the_same_update_and_its_trial_leaves_no_mark(nodes):
    data = rows(21)
    job = Job(nodes(1), models.network, data)
    start = job.state()

    assert job.choose_loop(data).is_timed
    assert job.state() == start

    job.train(data, xla=True)
    compiled = job.state()
    job.load(start)
    job.train(data)
    for found, wanted in zip(compiled.weights, job.state().weights, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_learning_rate_that_was_edited_in_the_builder_beats_the_saved_one(nodes):
    saved = Job(nodes(1), partial(with_rate, 0.5), rows(1)).state()
    job = Job(nodes(1), partial(with_rate, 0.25), rows(1))

    job.load(saved)

    assert job.ask(lambda learner: float(learner.model.optimizer.learning_rate)) == 0.25


def test_randomness_that_no_checkpoint_can_hold_is_refused_in_deterministic_mode(nodes):
    def noisy():
        x = keras.Input((3,), name="x")
        shaken = keras.layers.Lambda(lambda each: each + tf.random.normal(tf.shape(each)))(x)
        model = keras.Model(x, keras.layers.Dense(1)(shaken))
        model.compile("sgd", "mse")
        return model

    with pytest.raises(ConfigError, match="SeedGenerator"):
        Job(nodes(1), noisy, rows(1), deterministic=True).train(rows(4))


def by_word(words, width=1):
    word = keras.Input((), dtype="string", name="word")
    ids = keras.layers.StringLookup(vocabulary=words, name="words")(word)
    model = keras.Model(word, keras.layers.Embedding(3, width)(ids))
    model.compile("sgd", "mse")
    return model


def test_a_warm_start_takes_what_matches_of_a_whole_file_and_rows_follow_their_words(nodes, tmp_path):
    def saved(*arguments):
        model = built(partial(by_word, *arguments), seed=7)
        model.save(tmp_path / "earlier.keras")
        return model.get_weights()[0], (tmp_path / "earlier.keras").read_bytes()

    job = Job(nodes(1), partial(by_word, ["red", "blue"]), rows(1))
    with pytest.raises(ConfigError, match="not a whole Keras 3 model file"):
        job.warm_start(saved(["red", "blue"])[1][:-100])

    for words, order in [(["blue", "red"], [0, 2, 1]), (["red", "blue"], [0, 1, 2])]:
        table, content = saved(words)
        job.warm_start(content)
        np.testing.assert_array_equal(job.state().weights[0], table[order])


@pytest.mark.parametrize("workers", [1, 2])
def test_scoring_gives_what_evaluate_gives_and_changes_nothing(nodes, workers):
    data, builder = rows(21), partial(models.network, dropout=0.5)
    job = Job(nodes(workers), builder, data)
    before = job.state()

    report = job.score(data)

    expected = built(builder).evaluate(data["x"], data["y"], batch_size=8, return_dict=True, verbose=0)
    assert report.scores == pytest.approx(expected, rel=1e-4)
    assert sum(total for total, _ in report.step_losses) / 21 == pytest.approx(expected["loss"], rel=1e-4)
    assert job.score(data, rehearsal=True).scores != report.scores
    assert job.state() == before


def test_recent_scores_fade_by_rows(nodes):
    job = Job(nodes(1), models.network, rows(1), score_window=40)

    first, second = job.train(rows(40, seed=1)), job.train(rows(40, seed=2))

    losses = [report.scores["loss"] for report in (first, second)]
    assert second.recent["loss"] == pytest.approx(np.average(losses, weights=[np.exp(-1), 1]), rel=1e-4)
    assert second.overall["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("named", "message"),
    [(True, "of_item: has another place.*weights of of_user"), (False, "reads item, and would get weights for user")],
)
def test_a_warm_start_refuses_like_embeddings_that_have_changed_places(tmp_path, named, message):
    def towers(order):
        inputs = {name: keras.Input((), dtype="int32", name=name) for name in ("user", "item")}
        rows = [keras.layers.Embedding(5, 2, name=f"of_{name}" if named else None)(inputs[name]) for name in order]
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()(rows) * 2))
        model.compile("sgd", "mse")
        return model

    (earlier := towers(["user", "item"])).save(file := tmp_path / "earlier.keras")

    with pytest.raises(ConfigError, match=message):
        load_weights(towers(["item", "user"]), file)
    load_weights(same := towers(["user", "item"]), file)
    np.testing.assert_array_equal(same.get_weights()[1], earlier.get_weights()[1])
