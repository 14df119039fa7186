"""Large embeddings are updated, exchanged and saved by the row."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from streamfit import ConfigError
from streamfit.store.deltas import KINDS
from tests.learning.harness import Job
from tests.learning.reference import assert_same_weights, built, by_name, keras_steps, rows
from tests.support import arrays_of


def wide(optimizer, size=1 << 17, **options):
    """Its ids are below 12, so most of the table is never touched."""
    inputs = {"x": keras.Input((3,), name="x"), "ids": keras.Input((4,), dtype="int32", name="ids")}
    embedded = layers.Flatten()(layers.Embedding(size, 2, keras.initializers.Constant(0.1))(inputs["ids"]))
    head = layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))
    model = keras.Model(inputs, head(layers.Concatenate()([embedded, inputs["x"]])))
    model.compile(getattr(keras.optimizers, optimizer)(0.02, **options), "mse")
    return model


def train_with_deltas(job, count=2, xla=False):
    """Checks that the deltas rebuild the very state, and are small."""
    full, deltas = job.state().parts, []
    for seed in range(count):
        job.train(rows(21, seed), [13, 8], xla)
        deltas.append(job.delta(seed + 1))
    chain = full | {name: part for delta in deltas for name, part in delta.items()}
    assert len(chain) == len(KINDS) * (1 + count)
    np.testing.assert_equal(arrays_of(chain), arrays_of(job.state().parts))
    assert sum(map(len, deltas[0].values())) * 100 < sum(map(len, full.values()))


@pytest.mark.parametrize(("workers", "optimizer"), [(1, "SGD"), (1, "Adagrad"), (2, "Adagrad")])
def test_updates_by_the_row_match_keras_and_deltas_restore_them(nodes, workers, optimizer):
    job, model = Job(nodes(workers), partial(wide, optimizer), rows(1)), built(partial(wide, optimizer))

    train_with_deltas(job)

    for seed in range(2):
        keras_steps(model, rows(21, seed), by_name("x", "ids"))
    assert_same_weights(job.state(), model)


def test_averaging_by_the_row_matches_averaging_a_small_table_whole(nodes):
    small = Job(nodes(2), partial(wide, "Adagrad", 12), rows(1), sync_every=2)
    for seed in range(2):
        small.train(rows(21, seed), [13, 8])
    expected = small.state().weights

    train_with_deltas(large := Job(nodes(2), partial(wide, "Adagrad"), rows(1), sync_every=2))

    for found, wanted in zip(large.state().weights, expected, strict=True):
        np.testing.assert_allclose(found[: len(wanted)], wanted, atol=1e-6)


def test_lazy_adam_is_adam_on_the_rows_of_a_step_and_leaves_the_others(nodes):
    first, second = (rows(2, seed) | {"ids": np.arange(8).reshape(2, 4) + 8 * seed} for seed in range(2))
    job, model = Job(nodes(1), partial(wide, "Adam"), first, lazy_adam=True), built(partial(wide, "Adam"))

    job.train(first)
    after_one = job.state().weights[0]
    job.train(second)

    for data in (first, second):
        keras_steps(model, data, by_name("x", "ids"))
    table, eager = job.state().weights[0], model.get_weights()[0]
    np.testing.assert_allclose(table[8:], eager[8:], atol=1e-6)
    np.testing.assert_array_equal(table[:8], after_one[:8])
    assert not np.allclose(eager[:8], after_one[:8])


@pytest.mark.parametrize(("optimizer", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_an_optimizer_that_moves_untouched_rows_keeps_full_checkpoints(nodes, optimizer, options):
    job = Job(nodes(1), partial(wide, optimizer, **options), rows(1))

    assert set(job.delta(1)) == set(KINDS)


def test_lazy_adam_is_refused_where_it_could_not_be_lazy(nodes):
    with pytest.raises(ConfigError, match="no weight decay"):
        Job(nodes(1), partial(wide, "Adam", weight_decay=0.1), rows(1), lazy_adam=True)
