"""`IdEmbedding` in a user's own model."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from streamfit import ConfigError
from streamfit.layers import IdEmbedding
from tests.learning.harness import Job, State, cut
from tests.learning.local import LocalJob, compiled, predictions
from tests.support import arrays_of


def shared(optimizer="adagrad", **options):
    """Two columns in one table, which is large enough to go by the row unless `output_dim` says otherwise."""
    inputs = {name: keras.Input((), dtype="string", name=name) for name in ("a", "b")}
    table = IdEmbedding(**{"output_dim": 30_000, "capacity": 8, "name": "items"} | options)
    model = keras.Model(inputs, keras.ops.sum(table(inputs["a"])[:, :3] * table(inputs["b"])[:, :3], 1, keepdims=True))
    model.compile(optimizer, "mse")
    return model


def pairs(count, seed=0):
    random = np.random.default_rng(seed)
    a, b = (np.char.add("id", (30 ** random.random(count)).astype(int).astype(str)) for _ in "ab")
    return {"a": a, "b": b, "y": random.normal(size=count)}


def records(columns):
    return [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]


def assert_same_state(found, expected, tolerance=1e-4):
    found, expected = arrays_of(found.parts), arrays_of(expected.parts)
    for name in (name for name in expected if not name.startswith(("metrics", "recent"))):
        if found[name].dtype.kind == "f":
            room = tolerance * np.abs(expected[name]).max()
            np.testing.assert_allclose(found[name], expected[name], atol=room, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def weight_per_id(optimizer="sgd", **options):
    ids = keras.Input((), dtype="int64", name="id")
    model = keras.Model(ids, IdEmbedding(1, embeddings_initializer="zeros", **options)(ids))
    model.compile(keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.5}}), "mse")
    return model


def test_ids_learn_as_in_an_embedding_with_a_row_for_each_and_are_served_so(tmp_path):
    ids = np.array([0, -1, 2**62, 2**62 + 1, 5])
    places, labels = np.random.default_rng(0).integers(5, size=40), np.random.default_rng(1).normal(size=40)
    rows = records({"id": ids[places], "y": labels})
    reference = compiled(each := keras.Input((), dtype="int32"), keras.layers.Embedding(6, 1, "zeros")(each))
    reference.optimizer.learning_rate = 0.5
    reference.fit(places, labels, batch_size=8, shuffle=False, verbose=0)
    job = LocalJob(partial(weight_per_id, capacity=5), rows)

    job.train(rows)

    served = predictions(job.export(tmp_path / "saved"), records({"id": np.append(ids, 6)}))
    np.testing.assert_allclose(served, reference.get_weights()[0][:, 0], atol=1e-6)


def test_two_columns_of_integers_have_a_table_each():
    def build():
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
        effects = [IdEmbedding(1, capacity=4, embeddings_initializer="zeros")(each) for each in inputs.values()]
        return compiled(inputs, keras.ops.add(*effects))

    rows = [{"user": row % 2, "item": row % 3, "y": row % 2 - row % 3} for row in range(960)]
    job = LocalJob(build, rows)

    job.train(rows)

    assert job.score(rows).scores["loss"] < 1e-3


@pytest.mark.parametrize(("optimizer", "capacity"), [("adagrad", 1 << 18), ("rmsprop", 1)])
def test_a_freed_row_and_its_slots_start_afresh(optimizer, capacity):
    def loss_after(*earlier):
        job = LocalJob(partial(weight_per_id, optimizer, capacity=capacity, expire_after=8), [{"id": 1, "y": 1.0}])
        job.train([*earlier, *[{"id": 2, "y": 1.0}] * 8])
        return job.score([{"id": 2, "y": 0.0}]).scores["loss"], job.learner.model.layers[1].map.contents()[1].tolist()

    first = [{"id": 1, "y": 50.0}] * 8 + [{"id": np.iinfo(np.int64).min, "y": 0.0}] * 8

    assert loss_after(*first) == (pytest.approx(loss_after()[0]), [2])


def test_a_step_scores_a_new_id_as_it_would_have_been_served():
    rows = records(pairs(24))
    job = LocalJob(partial(shared, output_dim=3, capacity=40, min_count=2), rows)
    job.train(rows[:16])

    served = job.score(rows[16:])
    trained = job.train(rows[16:])

    assert trained.id_tables["items"]["size"] > served.id_tables["items"]["size"]
    assert trained.scores["loss"] == pytest.approx(served.scores["loss"], rel=1e-6)


def test_workers_loops_and_restarts_agree_under_eviction(nodes):
    build, data = partial(shared, min_count=2, expire_after=16), pairs(200)
    alone = LocalJob(build, records(data))
    totals = alone.train(records(data)).id_tables
    compiled_alone = LocalJob(build, records(data))
    compiled_alone.train(records(data), xla=True)
    job = Job(nodes(2), build, data)

    job.train(cut(data, 0, 96), splits=[1, 50, 45], xla=True)
    half = job.state()
    job.train(cut(data, 96, 200), xla=True)
    whole = job.state()
    job.load(half)
    report = job.train(cut(data, 96, 200), splits=[30, 74], xla=True)

    assert min(totals["items"].values()) > 0
    assert report.id_tables == totals
    assert job.state().parts == whole.parts
    assert compiled_alone.learner._loop.xla_obstacle is job.ask(lambda learner: learner._loop.xla_obstacle) is None
    for state in (whole, compiled_alone.state()):
        assert_same_state(state, alone.state())


def test_workers_that_average_hold_one_map_and_one_table(nodes):
    job = Job(nodes(2), shared, data := pairs(200), sync_every=3)

    report = job.train(data)

    assert report.id_tables["items"]["evictions"] > 0
    assert np.isfinite(arrays_of(job.state().parts)["items/table/embeddings"]).all()  # `state` compares the nodes


def test_a_delta_holds_the_touched_rows_and_the_deletions():
    build = partial(weight_per_id, "adagrad", capacity=1 << 18, expire_after=16)
    job, restored = (LocalJob(build, [{"id": 1, "y": 1.0}]) for _ in range(2))
    job.train(records({"id": np.arange(8), "y": np.ones(8)}))
    full = job.state()
    job.train(records({"id": np.arange(32) % 2 + 100, "y": np.ones(32)}))
    delta = job.state(delta=1)

    restored.load(State(full.record, full.parts | delta.parts))

    assert sum(map(len, delta.parts.values())) < 3000 < 1 << 20 < len(full.parts["model"])
    assert restored.state().parts == job.state().parts
    assert restored.learner.model.layers[1].map.contents()[0].tolist() == [100, 101]


class Words(keras.Layer):
    def call(self, texts):
        return tf.strings.split(texts).to_tensor("")

    def compute_output_spec(self, texts):
        return keras.KerasTensor((None, None), "string")


def pooled(name, dtype, shape, prepare=lambda each: each):
    values = keras.Input(shape, dtype=dtype, name=name)
    return compiled(values, IdEmbedding(1, 20, combiner="mean", embeddings_initializer="zeros")(prepare(values)))


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (partial(pooled, "v", "int64", (None,)), [[5], [6, 7, 7], [5]]),
        (partial(pooled, "v", "string", (), lambda each: Words()(each)), ["e", "f g g", ""]),
    ],
)
def test_padding_is_no_id(build, values):
    rows = [{"v": each, "y": 1.0} for each in values]
    job = LocalJob(build, rows, batch_size=2)

    report = job.train(rows)

    assert report.id_tables["id_embedding"]["size"] == 3
    assert job.score(rows[1:2]).scores["loss"] == pytest.approx((1 - (0.1 / 3 + 2 * 0.2 / 3) / 3) ** 2)


def test_ids_that_depend_on_a_weight_are_refused():
    def build():
        x = keras.Input((2,), name="x")
        return compiled(x, IdEmbedding(1, 4)(keras.ops.argmax(keras.layers.Dense(2)(x), 1)))

    with pytest.raises(ConfigError, match="may depend only on the columns"):
        LocalJob(build, [{"x": [1.0, 2.0], "y": 1.0}]).state()


def test_keras_alone_can_fit_save_and_load_it(tmp_path):
    model = weight_per_id(capacity=2)
    model.fit(np.array([1, 1, 1, 2, 3]), np.array([4.0, 4.0, 4.0, 5.0, 6.0]), batch_size=1, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")

    loaded = keras.saving.load_model(tmp_path / "model.keras")

    assert loaded(np.array([1, 2, 3])).numpy().ravel().tolist() == [4, 0, 6]
