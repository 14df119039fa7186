"""Saved tensors go back to the layers that learned them, however the builder was edited, or else it is refused."""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from streamfit import ConfigError
from streamfit.learning.models import create_variables
from streamfit.learning.naming import seed_states
from streamfit.learning.state import ModelState
from streamfit.store.manifest import Manifest
from tests.learning.local import LocalJob
from tests.support import arrays_of

RECORDS = [{"user": row % 5, "item": row % 7, "y": row % 3 / 2} for row in range(16)]


def tagged(tag, layer):
    """Says what a layer is for, in a way that only these tests can see."""
    vars(layer)["tag"] = tag
    return layer


def done(inputs, outputs=None, optimizer="adam"):
    model = inputs if outputs is None else keras.Model(inputs, outputs)
    model.compile(optimizer, "mse")
    return model


def ids(*names):
    return {name: keras.Input((), dtype="int32", name=name) for name in names}


def dense(tag, units=2, activation=None, name=None):
    return tagged(tag, layers.Dense(units, activation, name=name))


def factors(order=("user", "item"), merge="dot", named=False, columns=("user", "item"), optimizer="adam"):
    inputs, column = ids(*columns), dict(zip(("user", "item"), columns, strict=True))
    embedded = [
        tagged(tag, layers.Embedding(9, 2, name=f"{tag}s" if named else None))(inputs[column[tag]]) for tag in order
    ]
    merged = layers.Dot(1)(embedded) if merge == "dot" else layers.Concatenate()(embedded)
    return done(inputs, dense("head", 1)(merged), optimizer)


def towers(made="ab", joined="ab", merge=layers.Concatenate, activations=(None, None), named=False, rate=0.1):
    x, ends = keras.Input((2,)), {}
    for tag in made:
        hidden = dense(f"{tag}1", name=tag if named else None)(x)
        hidden = layers.Activation(activations["ab".index(tag)])(tagged(f"{tag}-", layers.Dropout(rate))(hidden))
        ends[tag] = dense(f"{tag}2")(hidden)
    return done(x, dense("head", 1)(merge()([ends[tag] for tag in joined])))


def heads(made="yz"):
    x = keras.Input((2,))
    model = keras.Model(x, {tag: dense(tag, 1)(x) for tag in made})
    model.compile("adam", {"y": "mse"})
    return model


def shared(order=("user", "item")):
    inputs, table = ids("user", "item"), tagged("table", layers.Embedding(9, 2))
    return done(inputs, dense("head", 1)(layers.Concatenate()([table(inputs[name]) for name in order])))


def nested(order=("user", "item")):
    inputs = ids("user", "item")
    stacks = [keras.Sequential([tagged(tag, layers.Embedding(9, 2)), dense(f"{tag}+", name="top")]) for tag in order]
    return done(inputs, layers.Dot(1)([stack(inputs[tag]) for stack, tag in zip(stacks, order, strict=True)]))


def stack(names=(None, None), extra=False, wrapped=False, units=2):
    hidden = [dense("a", units, name=names[0]), *[layers.ReLU()] * extra, dense("b", 2 + wrapped % 2, name=names[1])]
    return done(
        keras.Sequential([keras.Input((2,)), *([keras.Sequential(hidden)] if wrapped > 1 else hidden), dense("c", 1)])
    )


class Subclassed(keras.Model):
    def __init__(self, order, attributes, names):
        super().__init__()
        self.kept_as = attributes
        for tag in order:
            setattr(self, attributes[tag], tagged(tag, layers.Embedding(9, 2, name=names.get(tag))))

    def call(self, inputs):
        user, item = (getattr(self, self.kept_as[tag])(inputs[tag][:, 0]) for tag in ("user", "item"))
        return keras.ops.sum(user * item, axis=1, keepdims=True)


def subclassed(order=("user", "item"), attributes=("user", "item"), names=None, optimizer="adam"):
    return done(
        Subclassed(order, dict(zip(("user", "item"), attributes, strict=True)), names or {}), optimizer=optimizer
    )


class Listed(keras.Model):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def call(self, inputs):
        value = keras.ops.cast(keras.ops.concatenate([inputs["user"], inputs["item"]], 1), "float32")
        for layer in self.items:
            value = layer(value)
        return value[:, :1]


def listed(tags="abc", names=None):
    return done(Listed([layers.ReLU() if tag == "-" else dense(tag, name=(names or {}).get(tag)) for tag in tags]))


class Zipped(keras.Model):
    def __init__(self, columns):
        super().__init__()
        self.columns, self.tables = columns, [tagged(name, layers.Embedding(9, 1)) for name in columns]

    def call(self, inputs):
        return sum(table(inputs[name][:, 0]) for name, table in zip(self.columns, self.tables, strict=True))


def zipped(order=("user", "item")):
    return done(Zipped(order))


class Scales(layers.Layer):
    def __init__(self, order):
        super().__init__()
        for tag in order:
            setattr(self, tag, tagged(tag, self.add_weight(shape=(2,))))

    def call(self, x):
        return x * self.gain + self.shift


def scaled(order=("gain", "shift")):
    return done(keras.Sequential([keras.Input((2,)), Scales(order), dense("head", 1)]))


def sliced(order=(0, 1)):
    x = keras.Input((2,))

    def column(n):
        return layers.Lambda(lambda x: x[:, n : n + 1])(x)

    parts = [dense(str(n))(column(n)) for n in order]
    return done(x, dense("head", 1)(layers.Add()(parts)))


def hashed(salts=(1, 2)):
    inputs = ids("user")
    embedded = [layers.Embedding(9, 2)(layers.Hashing(9, salt=salt)(inputs["user"])) for salt in salts]
    return done(inputs, layers.Dense(1)(layers.Concatenate()(embedded)))


def state_of(builder):
    job = LocalJob(builder, RECORDS)
    create_variables(job.model, job.signature)
    return job.model, ModelState(job.model, job.signature, job.fields)


def by_tag(model):
    """The weights, the random state and the optimizer's slots of each tagged layer."""
    found, optimizer = {}, getattr(model.optimizer, "inner_optimizer", model.optimizer)
    lists = [getattr(optimizer, name, None) for name in ("_momentums", "_velocities", "_r", "_c", "_v")]
    for owner in (each for each in (*model._flatten_layers(), *model.weights) if "tag" in vars(each)):
        variables = getattr(owner, "variables", [owner])
        slots = [each[optimizer._get_variable_index(v)] for v in variables if v.trainable for each in lists if each]
        found[owner.tag] = [each.numpy() for each in (*variables, *slots)]
    return found


def restored(before, after):
    """Saves one model with another value in each variable, and loads that into the other."""
    model, state = state_of(before)
    for number, variable in enumerate((*model.weights, *seed_states(model), *model.optimizer.variables)):
        variable.assign(np.full(variable.shape, number + 1, variable.dtype))
    arrays = {key: array for part in state.freeze({}).values() for key, array in part.items()}
    saved = Manifest.from_bytes(Manifest(model=state.record).to_bytes(), "here").model
    edited, target = state_of(after)
    target.load(saved, arrays)
    return by_tag(model), by_tag(edited)


SWAPPED = {"order": ("item", "user")}
ADDED = partial(towers, merge=layers.Add, activations=("relu", "tanh"))
AUTOMATIC = {"a": "dense_2", "b": "dense_1", "c": "dense"}


@pytest.mark.parametrize(
    ("builder", "edit"),
    [
        (factors, SWAPPED),
        (partial(factors, named=True), SWAPPED),
        (factors, SWAPPED | {"named": True}),
        (partial(factors, merge="concatenate"), {"columns": ("customer", "item")}),
        (subclassed, SWAPPED),
        (partial(subclassed, optimizer="adafactor"), SWAPPED),
        (subclassed, SWAPPED | {"attributes": ("customer", "item")}),
        (subclassed, SWAPPED | {"attributes": "ab", "names": {"user": "embedding", "item": "embedding_1"}}),
        (nested, SWAPPED),
        (shared, {}),
        (zipped, {}),
        (sliced, {"order": (1, 0)}),
        (towers, {"made": "ba"}),
        (towers, {"made": "ba", "rate": 0.2}),
        (partial(towers, merge=layers.Add), {"rate": 0.2}),
        (ADDED, {"made": "ba", "joined": "ba"}),
        (heads, {"made": "zy"}),
        (stack, {"names": ("first", "second")}),
        (stack, {"names": ("dense_2", "dense_1")}),
        (partial(stack, names=("first", "second")), {"names": ("one", "two")}),
        (stack, {"extra": True}),
        (partial(stack, wrapped=1), {"wrapped": 3}),
        (listed, {"tags": "a-bc"}),
        (partial(listed, names=AUTOMATIC), {"tags": "cab"}),
        (partial(listed, names={"a": "first"}), {"tags": "bca"}),
        (scaled, {"order": ("shift", "gain")}),
    ],
)
def test_each_layer_gets_its_own_state_back(builder, edit):
    expected, found = restored(builder, partial(builder, **edit))

    assert len(expected) > 1
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("builder", "edit", "message"),
    [
        (partial(factors, merge="concatenate"), SWAPPED, "input 1: was 'user', is now 'item'"),
        (zipped, SWAPPED, "tables.0: was fed by input user; is now fed by input item"),
        (shared, SWAPPED, "input 1: was 'user', is now 'item'"),
        (partial(factors, named=True), {"columns": ("item", "user")}, "input 1: was 'user', is now 'item'"),
        (partial(towers, named=True), {"joined": "ba"}, "dense_2: was fed by dense, dense_1; is now fed by dense_1, d"),
        (partial(ADDED, merge=layers.Concatenate), {"joined": "ba"}, "was fed by dense_1, dense_3; is now fed by d"),
        (hashed, {"salts": (2, 1)}, "differs from the one in the checkpoint"),
        (hashed, {"salts": (1, 3)}, "hashing_1/vocabulary: was Hashing with hash"),
        (subclassed, {"attributes": "ab"}, r"belong to these:\n  a, b\n.*`name`.*: embedding, embedding_1\."),
        (
            partial(subclassed, names={"user": "e1", "item": "e2"}),
            {"names": {"user": "e2", "item": "e1"}},
            "e1: was the attribute user, is now item",
        ),
        (ADDED, {"activations": ("gelu", "elu")}, "nothing tells which"),
        (
            partial(stack, names=("wide", None)),
            {"units": 3},
            r"wide/kernel: was float32\[2, 2\], is now float32\[2, 3\]",
        ),
        (listed, {"tags": "abcd"}, r"items.3/kernel: was absent, is now float32\[2, 2\]"),
        (factors, {"optimizer": "sgd"}, "optimizer: was Adam, is now SGD"),
    ],
)
def test_an_edit_that_could_give_weights_another_meaning_is_refused(builder, edit, message):
    with pytest.raises(ConfigError, match=message):
        restored(builder, partial(builder, **edit))


def test_keys_name_the_layers_and_stay_short_in_a_deep_network():
    def deep():
        x = hidden = keras.Input((2,))
        for _ in range(30):
            hidden = hidden + layers.Dense(2)(hidden)
        return done(x, layers.Dense(1, name="a@b#2")(hidden))

    assert {"Embedding(user)/embeddings/momentum", "Dense/bias", "(optimizer)/iteration"} <= set(
        state_of(factors)[1].variables
    )
    assert "Sequential(item)/top/kernel" in state_of(nested)[1].variables
    assert {"Dense#30/kernel", "a%40b%232/bias"} <= set(state_of(deep)[1].variables)


class Large(Subclassed):
    def __init__(self, order):
        keras.Model.__init__(self)
        self.kept_as = {tag: tag for tag in order}
        for tag in order:
            setattr(self, tag, tagged(tag, layers.Embedding(1 << 17, 2)))


def large(order=("user", "item")):
    return LocalJob(lambda: done(Large(order)), RECORDS, lazy_adam=True)


def test_a_reordered_model_goes_on_from_deltas_that_span_batches_as_the_first_would():
    first = large()
    full = first.state()
    first.train(RECORDS[:2])
    first.train(RECORDS[2:4])
    delta = first.state(delta=1)
    assert set(delta.parts) == {"model-0001", "training-0001"}
    (second := large(**SWAPPED)).load(replace(delta, parts=full.parts | delta.parts))

    assert first.train(RECORDS).overall == second.train(RECORDS).overall

    np.testing.assert_equal(by_tag(second.model), by_tag(first.model))
    assert second.state(delta=2).parts == first.state(delta=2).parts


def test_a_positional_checkpoint_loads_whole_and_is_never_the_base_of_a_delta():
    first = large()
    first.train(RECORDS)
    model = first.model
    groups = {"weight": model.weights, "optimizer": model.optimizer.variables, "seed": seed_states(model)}
    arrays = {f"{kind}/{n:05}": np.asarray(each.numpy()) for kind in groups for n, each in enumerate(groups[kind])}
    listed = {"weights": [[each.path, f"float32{list(each.shape)}"] for each in model.weights]}
    saved = first.learner.record.model_copy(update={"layout": (), "fingerprint": listed})

    (second := large()).learner.load(saved, arrays)

    np.testing.assert_equal(by_tag(second.model), by_tag(model))
    assert set(second.state(delta=1).parts) == {"model", "training"}
    assert set(second.state(delta=1).parts) == {"model-0001", "training-0001"}
    with pytest.raises(ConfigError, match=r"weights, .*embeddings: was float32\[131072, 2\], is now float32\[9, 2\]"):
        LocalJob(subclassed, RECORDS).learner.load(saved, arrays)


def test_a_positional_checkpoint_refuses_named_layers_that_have_changed_places():
    build = partial(subclassed, names={"user": "users", "item": "items"})
    model, state = state_of(build)
    listed = {"weights": [[each.path, "float32[9, 2]"] for each in model.weights]}

    with pytest.raises(ConfigError, match=r"items/embeddings has taken the place of .*users/embeddings"):
        state_of(partial(build, **SWAPPED))[1].load(
            state.record.model_copy(update={"layout": (), "fingerprint": listed}), {}
        )


def test_the_totals_of_reordered_metrics_stay_their_own():
    def job(names):
        def build():
            model = stack()
            model.compile("sgd", "mse", metrics=list(names))
            return model

        return LocalJob(build, RECORDS)

    (first := job(["mae", "mse"])).train(RECORDS)
    (second := job(["mse", "mae"])).load(first.state())

    assert second.train(RECORDS[:3]).overall == first.train(RECORDS[:3]).overall


class Restless(keras.Model):
    """It changes itself at every call."""

    def __init__(self):
        super().__init__()
        self.noise, self.head = layers.Dropout(0.5), layers.Dense(1)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, inputs):
        self.calls.assign_add(1.0)
        return self.head(self.noise(keras.ops.cast(inputs["user"], "float32"), training=True)) + keras.random.normal(
            (1,)
        )


class OwnStep(Restless):
    def train_step(self, data):
        return super().train_step(data)

    def test_step(self, data):
        return self.train_step(data)


@pytest.mark.parametrize("kind", [Restless, OwnStep])
def test_scoring_leaves_all_saved_state_as_it_was(kind):
    job = LocalJob(lambda: done(kind()), RECORDS)
    before = job.state()

    for in_training_mode in (False, True):
        assert job.score(RECORDS, in_training_mode).trained == len(RECORDS)
        assert job.state() == before


def test_a_frozen_state_is_not_changed_by_later_steps():
    for job in (large(), LocalJob(factors, RECORDS)):
        job.train(RECORDS)
        expected, frozen = job.state(), job.learner.freeze()

        job.train(RECORDS)

        np.testing.assert_equal(frozen["model"] | frozen["training"], arrays_of(expected.parts))
        assert job.state() != expected
