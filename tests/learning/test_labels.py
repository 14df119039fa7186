"""Each output learns the column that is meant for it, and only values that its loss has a meaning for."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, losses

from streamfit import ConfigError, InputError
from streamfit_connectors.records.names import sources
from tests.learning.local import LocalJob, assert_same_model, compiled
from tests.learning.reference import built
from tests.unit.records.writers import picture

SALES = [{"x": 0.0, "price": 100.0, "days": 3.0, "cost": 7.0, "wait": 1.0}] * 8


def heads(*names, kind=dict, loss="mse"):
    def build():
        x = keras.Input((1,), name="x")
        if kind is dict:
            return compiled(x, {name: layers.Dense(1)(x) for name in names}, loss)
        return compiled(x, kind(layers.Dense(1, name=name)(x) for name in names), loss)

    return build


def learned(job):
    return {name: sources(job.signature.columns[use.column]) for name, use in job.signature.labels.items()}


def test_the_outputs_of_a_dictionary_learn_the_labels_of_their_keys():
    job = LocalJob(heads("price", "days", loss={"price": "mse", "days": "mse"}), SALES, label=["price", "days"])

    job.train(SALES * 60)

    found = {name: float(each[0, 0]) for name, each in job.model(np.zeros((1, 1))).items()}
    assert found == pytest.approx({"price": 100, "days": 3}, rel=1e-3)


@pytest.mark.parametrize(
    ("builder", "label", "expected"),
    [
        (heads("Price", "DAYS"), ["days", "price"], {"Price": "price", "DAYS": "days"}),
        (heads("price", "days"), ["days", "cost"], {"price": "cost", "days": "days"}),
        (heads("price", "days", kind=list), ["days", "cost"], {"price": "cost", "days": "days"}),
        (heads("b", "a", kind=tuple), ["cost", "wait"], {"b": "cost", "a": "wait"}),
        (heads("a", "b"), ["wait", "cost"], {"a": "wait", "b": "cost"}),
        (heads("price_out", "days_out"), ["days", "cost"], {"price_out": "cost", "days_out": "days"}),
        (heads("b", "a"), {"a": "wait", "b": "cost"}, {"a": "wait", "b": "cost"}),
        (heads("b", "a"), ["cost", "cost"], {"a": "cost", "b": "cost"}),
        (heads("b", "a", loss={"b": "mse"}), "cost", {"b": "cost"}),
        (heads("b", "a", kind=list, loss=[None, "mse"]), "cost", {"a": "cost"}),
    ],
)
def test_labels_go_by_name_first_and_then_in_an_order_that_is_not_in_doubt(builder, label, expected):
    assert learned(LocalJob(builder, SALES, label=label)) == {name: (each,) for name, each in expected.items()}


@pytest.mark.parametrize(
    ("builder", "label", "message"),
    [
        (heads("price", "days"), ["cost", "wait"], r'not named like.*label = \{ "price" = "...", "days" = "..." \}'),
        (heads("price_out", "days_out"), ["price", "days"], "Keras gave 'price' to 'days_out'"),
        (heads("price", "days"), "price", "loss for 2 outputs"),
        (heads("price", "days"), {"price": "cost"}, "loss for output days"),
        (heads("price", "days"), {"price": "cost", "dais": "wait"}, "the key dais"),
        (heads("price"), [], 'autoencoder, set label = "@inputs"'),
        (heads("a"), ["cost", "wait"], "do not fill side by side"),
    ],
)
def test_labels_that_would_have_to_be_guessed_are_refused(builder, label, message):
    with pytest.raises(ConfigError, match=message):
        LocalJob(builder, SALES, label=label)


@pytest.mark.parametrize("keys", [("price", "days"), (0, 1)])
def test_a_models_own_compute_loss_gets_its_labels_by_key_or_as_a_list(keys):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.price, self.days = layers.Dense(1), layers.Dense(1)

        def call(self, x):
            return {"price": self.price(x), "days": self.days(x)}

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return sum(keras.ops.mean((y[a] - y_pred[b]) ** 2) for a, b in zip(keys, ("price", "days"), strict=True))

    def build():
        (model := Own()).compile(keras.optimizers.SGD(0.5))
        return model

    job = LocalJob(build, SALES, label=["price", "days"], inputs="x")
    job.train(SALES)

    assert (job.model.price.bias.numpy(), job.model.days.bias.numpy()) == pytest.approx((100, 3))


def one_head(loss, units=1):
    def build():
        x = keras.Input((1,), name="x")
        return compiled(x, layers.Dense(units, "sigmoid")(x), loss)

    return build


class Renamed(losses.BinaryCrossentropy):
    pass


class SkipsUnknown(losses.BinaryCrossentropy):
    def call(self, y, guess):
        return super().call(y, guess) * keras.ops.cast(y[:, 0] >= 0, "float32")


@pytest.mark.parametrize(
    ("loss", "units", "good", "bad"),
    [
        ("binary_crossentropy", 1, [0, 0.3, 1], [7, -1]),
        ("bce", 1, [1], [7]),
        ("crossentropy", 1, [1], [7]),
        ("crossentropy", 3, [2], [3, 0.5]),
        (losses.BinaryFocalCrossentropy(), 1, [1], [7]),
        (Renamed(), 1, [1], [7]),
        (partial(losses.binary_crossentropy, label_smoothing=0.1), 1, [1], [7]),
        (lambda y, guess: 2 * losses.binary_crossentropy(y, guess, from_logits=True), 1, [1], [7]),
        (SkipsUnknown(), 1, [1, -1], []),
        ("categorical_crossentropy", 2, [[0.2, 0.8], [0, 7]], [[2, -1]]),
        (losses.SparseCategoricalCrossentropy(ignore_class=-1), 3, [-1, 2], [3, -2]),
        ("hinge", 1, [-1, 0, 1], [2]),
        ("poisson", 1, [0, 70], [-1]),
        ("msle", 1, [0, 70], [-2]),
        ("mse", 1, [-1, 7], []),
    ],
)
def test_a_label_outside_the_range_of_its_loss_is_rejected(loss, units, good, bad):
    records = [{"x": 0.5, "y": each} for each in (*good, *bad)]

    job = LocalJob(one_head(loss, units), records[:1])

    assert job.decode(records).positions.tolist() == list(range(len(good)))


def test_a_negative_weight_is_trained_as_in_keras_where_it_may_be_a_reward():
    records = [{"x": 0.5, "y": 1, "w": each} for each in (0, 2, -1)]

    assert LocalJob(one_head("sparse_categorical_crossentropy", 2), records, weight="w").reasons(records) == []


def autoencoder(shape, name=None):
    def build():
        x = keras.Input(shape, name=name)
        return compiled(x, layers.Dense(shape[-1])(layers.Dense(1)(x)))

    return build


@pytest.mark.parametrize("keywords", [{"label": "@inputs"}, {"label": ["a", "b", "c"]}])
def test_an_autoencoder_learns_its_side_by_side_inputs(keywords):
    values = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    records = [dict(zip("abc", row, strict=True)) for row in values.tolist()]
    job, expected = LocalJob(autoencoder((3,)), records, **keywords), built(autoencoder((3,)))

    job.train(records)

    expected.train_on_batch(values, values)
    assert_same_model(job.model, expected)


def test_an_autoencoder_may_take_a_vector_a_picture_or_named_inputs():
    def named():
        inputs = {name: keras.Input((1,), name=name) for name in ("price", "days")}
        code = layers.Dense(1)(layers.Concatenate()(list(inputs.values())))
        return compiled(inputs, {name: layers.Dense(1)(code) for name in inputs})

    pictures = [{"image": picture(np.zeros((2, 2))), "label": "cats", "path": "a.png"}]
    for label in ("image", "@inputs"):
        signature = LocalJob(autoencoder((2, 2, 1)), pictures, label=label).signature
        assert list(signature.labels.values()) == list(signature.inputs.values())
        assert [column.name for column in signature.columns] == ["image"]
    assert learned(LocalJob(named, SALES, label="@inputs")) == {"price": ("price",), "days": ("days",)}
    assert list(learned(LocalJob(autoencoder((2,)), [{"v": [1.0, 2.0]}], label="v")).values()) == [("v",)]
    with pytest.raises(InputError, match="No column is left"):
        LocalJob(autoencoder((1,)), [{"y": 1.0}])


def test_a_metric_that_is_not_finite_leaves_the_other_scores_alone():
    def broken(y, guess):
        return guess * np.nan

    def build():
        x = keras.Input((1,), name="x")
        return compiled(x, layers.Dense(1)(x), metrics=[broken, "mae"])

    recent = LocalJob(build, SALES, label="days").train(SALES).recent

    assert (recent["loss"], recent["mae"]) == (9, 3)
