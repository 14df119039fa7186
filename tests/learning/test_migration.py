"""A migration keeps what a model has learned. Where it only grows, its predictions stay and its new parts learn."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from streamfit import models
from streamfit.layers import IdEmbedding
from streamfit.learning.warm_start import warm_start
from streamfit.protocol.errors import ConfigError
from tests.learning.local import LocalJob
from tests.support import arrays_of

WORDS = ["red", "green", "blue", "grey", "pink"]


def make_records(count, seed):
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, count)).round(3)
    user, word = random.integers(0, 20, count), random.integers(0, len(WORDS), count)
    y = a - 2 * b + 3 * c + user % 3 + word
    columns = {"a": a, "b": b, "c": c, "user": user, "item": user * 7 % 11, "y": y, "z": a * b, "flag": 1 * (y > 3)}
    columns["word"] = np.array(WORDS)[word]
    columns["seq"] = np.stack([a, b, c, a, b, c], 1)
    return [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]


RECORDS, UNSEEN = make_records(96, 0), make_records(32, 1)


def finished(inputs, outputs, optimizer="adam"):
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.02}}), "mse")
    return model


def network(columns="ab", hidden=(6,), activation="relu", heads="y", frozen=False, optimizer="adam", normalise=False):
    """No layer has a name."""
    inputs = {name: keras.Input((1,), name=name) for name in columns}
    values = layers.Concatenate()(list(inputs.values())) if len(columns) > 1 else inputs[columns]
    for depth, units in enumerate(hidden):
        values = layers.Dense(units, activation, trainable=not (frozen and depth == 0))(values)
        values = layers.BatchNormalization()(values) if normalise else values
    return finished(inputs, {head: layers.Dense(1)(values) for head in heads}, optimizer)


def joined(width):
    model = keras.Sequential([keras.Input((width,)), layers.Dense(5, "relu"), layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def subclassed(columns="ab", hidden=(6,)):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [*(layers.Dense(units, "relu") for units in hidden), layers.Dense(1)]

        def call(self, inputs):
            values = keras.ops.stack([keras.ops.reshape(inputs[name], [-1]) for name in columns], 1)
            for layer in self.stack:
                values = layer(values)
            return values

    model = Network()
    model.compile("adam", "mse")
    return model


def residual(blocks, width=6):
    inputs = keras.Input((6,), name="seq")
    values = layers.Dense(width)(inputs)
    for block in range(blocks):
        values += layers.Dense(width, "relu", name=f"out_{block}")(layers.Dense(4, "relu", name=f"in_{block}")(values))
    return finished(inputs, layers.Dense(1)(values))


def factors(size=20, dim=3, bias=False):
    user, item = (keras.Input((), dtype="int32", name=name) for name in ("user", "item"))
    score = layers.Dot(1)([layers.Embedding(size, dim)(user), layers.Embedding(11, dim)(item)])
    return finished([user, item], score + layers.Embedding(size, 1, name="bias")(user) if bias else score)


def embedded(encode, rows):
    word, a = keras.Input((), dtype="string", name="word"), keras.Input((1,), name="a")
    vector = layers.Embedding(rows, 3)(encode()(word)) if rows else encode()(word)
    return finished([word, a], layers.Dense(1)(layers.Concatenate()([vector, a])))


def lookup(words, **options):
    return partial(
        embedded, partial(layers.StringLookup, vocabulary=words, **options), 0 if options else len(words) + 1
    )


def id_table(capacity, dim=3, columns=("user",)):
    inputs, table = [keras.Input((), dtype="int64", name=name) for name in columns], IdEmbedding(dim, capacity)
    vectors = [table(each) for each in inputs]
    return finished(inputs, layers.Dense(1)(layers.Concatenate()(vectors) if inputs[1:] else vectors[0]), "adagrad")


def sequence(kind, units):
    inputs = keras.Input((6,), name="seq")
    steps = layers.Reshape((3, 2))(inputs)
    values = (
        layers.Flatten()(layers.Conv1D(units, 2, activation="relu")(steps)) if kind == "conv" else kind(units)(steps)
    )
    return finished(inputs, layers.Dense(1)(values))


def job_of(model, previous=None):
    builder, keywords = model if isinstance(model, tuple) else (model, {})
    return LocalJob(builder, RECORDS, previous, **{"label": "y", "batch_size": 32} | keywords)


class Migrated:
    def __init__(self, before, after):
        self.old = job_of(before)
        self.old.train(RECORDS)
        self.expected, self.saved = self.old.predict(UNSEEN), self.old.state()
        self.new = job_of(after, self.old.features)
        self.plan = self.new.migrate(self.saved)
        self.fates = {each.name: each.fate for each in self.plan.tensors}

    def assert_same_predictions(self):
        assert self.plan.is_needed
        assert not self.plan.cautions
        found = self.new.predict(UNSEEN)
        if len(found) == len(self.expected) == 1:
            found = dict(zip(self.expected, found.values(), strict=True))
        for name, expected in self.expected.items():
            np.testing.assert_allclose(found.get(name, found.get("y")), expected, rtol=1e-4, atol=1e-5)

    def assert_all_learns(self):
        """Every trainable weight moves, and so does what was set to nothing. A ReLU may happen to be dead."""
        weights = self.new.model.trainable_weights
        before = [np.array(each.numpy()) for each in weights]
        self.new.train(RECORDS * 2)
        for weight, earlier in zip(weights, before, strict=True):
            moved, was_nothing = np.abs(weight.numpy() - earlier) > 1e-4, np.abs(earlier) < 1e-6
            assert moved.any(), weight.path
            assert was_nothing.sum() < 3 or moved[was_nothing].mean() > 0.2, weight.path


def with_inputs(builder, names, **keywords):
    return builder, {"inputs": list(names), **keywords}


GROWTHS = {
    "a feature between two others": (partial(network, "ac"), partial(network, "abc")),
    "a second input": (partial(network, "b"), partial(network, "ab")),
    "a column of a joined input": (with_inputs(partial(joined, 2), "ac"), with_inputs(partial(joined, 3), "bca")),
    "wider layers": (partial(network, hidden=(6, 12)), partial(network, hidden=(12, 20))),
    "wider, with batch norm": (partial(network, normalise=True), partial(network, "abc", (9,), normalise=True)),
    "a layer as wide": (network, partial(network, hidden=(6, 6))),
    "a narrower layer": (network, partial(network, hidden=(6, 4))),
    "a layer where there was none": (partial(network, hidden=()), partial(network, hidden=(8,))),
    "two layers and a feature": (network, partial(network, "abc", (10, 8, 4))),
    "an output": ((partial(network, heads="z"), {"label": "z"}), (partial(network, heads="yz"), {"label": ["y", "z"]})),
    "a subclassed model": (
        with_inputs(partial(subclassed, "ac"), "ac"),
        with_inputs(partial(subclassed, "abc", (8, 8)), "abc"),
    ),
    "a residual block": (partial(residual, 1), partial(residual, 2, 8)),
    "factors, and a bias": (factors, partial(factors, 30, 5, bias=True)),
    "words before the others": (lookup(WORDS[2:]), lookup(WORDS)),
    "words of a one-hot vector": (lookup(WORDS[2:], output_mode="one_hot"), lookup(WORDS, output_mode="one_hot")),
    "twice the bins": tuple(partial(embedded, partial(layers.Hashing, bins), bins) for bins in (3, 6)),
    "an id table": (partial(id_table, 32), partial(id_table, 100, 5)),
    "a shared table's first use": (partial(id_table, 64), partial(id_table, 64, columns=("item", "user"))),
    "filters": (partial(sequence, "conv", 3), partial(sequence, "conv", 5)),
    "recurrent units": (partial(sequence, layers.GRU, 3), partial(sequence, layers.GRU, 5)),
}


@pytest.mark.parametrize("change", GROWTHS)
def test_a_model_that_only_grows_predicts_as_before_and_its_new_parts_learn(change):
    migrated = Migrated(*GROWTHS[change])

    migrated.assert_same_predictions()
    migrated.assert_all_learns()


def ready_made(builder, features, label="y", **options):
    return builder, {"label": label, "inputs": list(features), "features": features, "options": options}


FEW = {"a": "number", "user": "id"}
MORE = {"c": "number", "word": "id", **FEW}


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        (models.linear, {}),
        (models.dcn, {"hidden": [80, 8], "embedding_dim": 10, "crosses": 3}),
        (models.auto, {"hidden": [40, 8], "embedding_dim": 6}),
    ],
)
def test_a_ready_made_model_takes_features_a_label_and_layers_at_once(builder, options):
    before = ready_made(builder, FEW, capacity=256)
    migrated = Migrated(before, ready_made(builder, MORE, ["flag", "y"], capacity=512, **options))

    migrated.assert_same_predictions()
    migrated.new.train(RECORDS * 3)
    for feature, other in (("c", 2.0), ("word", "red")):
        changed = migrated.new.predict([each | {feature: other} for each in UNSEEN])
        assert np.abs(changed["y"] - migrated.new.predict(UNSEEN)["y"]).max() > 0.01, feature
    if builder is not models.linear:  # its vectors start at zero, and so must not meet weights of zero
        table = next(each for each in migrated.new.model.weights if each.name == "embeddings")
        assert table.numpy().any(axis=0).all()


def test_a_label_that_is_removed_leaves_the_others_predictions():
    before = ready_made(models.linear, MORE, ["flag", "y", "z"], capacity=256)
    migrated = Migrated(before, ready_made(models.linear, MORE, ["z", "y"], capacity=256))

    for name, found in migrated.new.predict(UNSEEN).items():
        np.testing.assert_allclose(found, migrated.expected[name], rtol=1e-5)
    assert list(migrated.fates.values()).count("dropped") == 2


def test_a_feature_that_is_removed_counts_as_zero_and_is_named_as_a_loss():
    migrated = Migrated(partial(network, "abc"), partial(network, "ac"))

    expected = migrated.old.predict([each | {"b": 0} for each in UNSEEN])
    np.testing.assert_allclose(migrated.new.predict(UNSEEN)["y"], expected["y"], atol=1e-5)
    assert migrated.plan.cautions == ["dense/kernel: [3, 6] to [2, 6], losing 1 of its rows or columns"]


def test_a_layer_that_is_removed_leaves_those_before_it():
    migrated = Migrated(partial(network, hidden=(6, 4)), network)

    assert [migrated.fates[f"dense{each}/kernel"] for each in ("", "_1")] == ["kept", "dropped"]
    assert np.array_equal(migrated.new.model.weights[0].numpy(), migrated.old.model.weights[0].numpy())
    assert "dense_1 is dropped" in migrated.plan.cautions


def test_one_columns_embedding_is_not_given_to_another():
    def model(column):
        ids = [keras.Input((), dtype="int32", name=name) for name in ("flag", column)]
        return finished(ids, layers.Dense(1)(layers.Concatenate()([layers.Embedding(20, 2)(each) for each in ids])))

    migrated = Migrated(partial(model, "user"), partial(model, "item"))

    fates = [each.fate for each in migrated.plan.tensors if "embeddings" in each.name]
    assert fates == ["kept", "new", "dropped"]


def test_slots_stay_with_their_rows_and_follow_freezing():
    def slots(job):
        return {key: each for key, each in arrays_of(job.state().parts).items() if key.endswith("kernel/velocity")}

    frozen = Migrated(partial(network, "ac"), partial(network, "ac", frozen=True))
    frozen.assert_same_predictions()
    assert "frozen" in frozen.plan.tensors[0].detail
    assert slots(frozen.new).keys() < slots(frozen.old).keys()
    assert all(np.array_equal(each, slots(frozen.old)[key]) for key, each in slots(frozen.new).items())

    grown = job_of(partial(network, "abc", (8,)))
    grown.migrate(frozen.saved)
    assert np.array_equal(slots(grown)["Dense/kernel/velocity"][::2, :6], slots(frozen.old)["Dense/kernel/velocity"])
    assert not slots(grown)["Dense/kernel/velocity"][1].any()
    assert grown.model.optimizer.iterations.numpy() == 3

    unfrozen = job_of(partial(network, "ac"))
    assert "unfrozen" in unfrozen.migrate(frozen.new.state()).tensors[0].detail
    unfrozen.train(RECORDS)
    assert not np.array_equal(unfrozen.model.weights[0].numpy(), frozen.old.model.weights[0].numpy())


def test_another_optimizer_keeps_the_weights_and_starts_its_slots_afresh():
    migrated = Migrated(network, partial(network, optimizer="rmsprop"))

    migrated.assert_same_predictions()
    assert migrated.fates["optimizer"] == "new"
    assert migrated.new.model.optimizer.iterations.numpy() == 0


def test_a_smaller_id_table_keeps_the_ids_that_came_most():
    old, new = job_of(partial(id_table, 32)), job_of(partial(id_table, 2))
    common = [each for each in RECORDS if each["user"] in (4, 9)]
    old.train(RECORDS + common * 20)

    assert new.migrate(old.state()).cautions
    np.testing.assert_allclose(*(list(job.predict(common).values()) for job in (new, old)), rtol=1e-6)


@pytest.mark.parametrize(
    ("before", "after", "caution"),
    [
        (partial(network, activation="tanh"), partial(network, hidden=(6, 6), activation="tanh"), "only a ReLU"),
        (network, partial(network, hidden=(6, 1)), "too few units"),
        (*(partial(embedded, partial(layers.Hashing, bins), bins) for bins in (3, 5)), "a multiple of its bins"),
        (lookup(WORDS), lookup(WORDS[1:]), "another row"),
        (
            ready_made(models.linear, FEW, capacity=64),
            ready_made(models.linear, FEW | {"item": {"kind": "id", "share": "user"}}, capacity=64),
            "shares ids",
        ),
    ],
)
def test_the_plan_says_when_predictions_will_change(before, after, caution):
    migrated = Migrated(before, after)

    assert any(caution in each for each in migrated.plan.cautions)
    assert not np.allclose(*(list(each.values()) for each in (migrated.new.predict(UNSEEN), migrated.expected)))


def test_a_model_that_fits_needs_no_migration_and_one_that_does_not_names_it():
    migrated = Migrated(network, network)

    assert not migrated.plan.is_needed
    with pytest.raises(ConfigError, match="streamfit migrate"):
        job_of(partial(network, "abc")).load(migrated.saved)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        GROWTHS["two layers and a feature"],
        GROWTHS["words before the others"],
        (ready_made(models.linear, FEW, capacity=64), ready_made(models.linear, MORE, ["flag", "y"], capacity=64)),
    ],
)
def test_a_warm_start_takes_what_matches(tmp_path, before, after):
    old, new = job_of(before), job_of(after)
    old.train(RECORDS)
    old.model.save(tmp_path / "old.keras")

    plan = warm_start(new.learner.model, new.signature, tmp_path / "old.keras", new.learner.migrate)

    assert not plan.cautions
    found = new.predict(UNSEEN)
    np.testing.assert_allclose(found.get("y", *list(found.values())[:1]), *old.predict(UNSEEN).values(), atol=1e-4)
