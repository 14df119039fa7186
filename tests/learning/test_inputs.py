"""Which column feeds which input, and what is refused."""

import json

import keras
import pytest
import tensorflow as tf
from keras import layers

from streamfit import ConfigError
from streamfit.serving.saved_model import serving_names
from streamfit.serving.versions import CARD
from streamfit.store.fingerprint import require_same_columns
from tests.learning.local import LocalJob, compiled, predictions

RECORDS = [{"a": 1, "b": 2, "c": 3, "pet": "cat", "y": 0.0, "z": 1.0}]


def weighted_sum(*names):
    """The first column, plus 1,000 times the second."""

    def build():
        inputs = {name: keras.Input((1,)) for name in names}
        total = layers.Dense(1, kernel_initializer=keras.initializers.Constant([[1], [1000]]))
        return compiled(inputs, total(layers.Concatenate()(list(inputs.values()))))

    return build


def test_an_export_that_records_no_serving_names_is_scored_by_its_exact_ones(tmp_path):
    records = [{"Pixel.1_11": 2, "Pixel.11_1": 3, "y": 0}]
    saved = LocalJob(weighted_sum("Pixel.1_11", "Pixel.11_1"), records).export(tmp_path / "saved")
    assert predictions(saved, records) == [3002]

    card = json.loads((saved / CARD).read_text())
    assert card.pop("serving")["inputs"] == {name: name for name in ("Pixel.1_11", "Pixel.11_1")}
    (saved / CARD).write_text(json.dumps(card))

    assert predictions(saved, records) == [3002]


def test_only_names_that_tensorflow_refuses_are_respelled_for_serving():
    kept = ["x", "user.id", "a-b", "c/d", "1st", "Price", "Unit_Price"]
    respelled = {"price": "price_2", "Unit Price": "Unit_Price_2", "CO(GT)": "CO_GT", "class": "class_2", "名": "input"}

    assert serving_names([*respelled, *kept]) == {name: name for name in kept} | respelled


def side_by_side():
    x = keras.Input((2,))
    return compiled(x, [layers.Dense(1)(x), layers.Dense(1)(x)])


def classifier():
    x = keras.Input((1,), name="a")
    return compiled(x, layers.Dense(3, "softmax")(x), "sparse_categorical_crossentropy")


JOINED = (side_by_side, {"inputs": ["a", "b"], "label": ["y", "z"]})
PETS = (classifier, {"label": "pet", "classes": ["cat", "dog"]})


@pytest.mark.parametrize(
    ("first", "builder", "edit", "message"),
    [
        (JOINED, None, {"inputs": ["b", "a"]}, "input 1: was 'a', is now 'b'"),
        (JOINED, None, {"inputs": ["a", "c"]}, "input 2: was 'b', is now 'c'"),
        (JOINED, None, {"label": ["z", "y"]}, "label 1: was 'y', is now 'z'"),
        (JOINED, None, {"label": ["y", "renamed"]}, None),
        (JOINED, None, {"inputs": ["A", "B"]}, None),
        (PETS, None, {"classes": ["dog", "cat"]}, "classes of 'pet': were cat, dog, are now dog, cat"),
        (PETS, None, {"classes": ["bird", "cat", "dog"]}, "classes of 'pet'"),
        (PETS, None, {"classes": ["cat", "dog", "bird"]}, None),
        ((weighted_sum("a", "b"), {}), weighted_sum("b", "a"), {}, "input 1: was 'a', is now 'b'"),
        ((weighted_sum("a", "b"), {}), weighted_sum("renamed", "b"), {}, None),
    ],
)
def test_an_edit_that_gives_the_weights_another_meaning_is_refused(first, builder, edit, message):
    before = LocalJob(first[0], RECORDS, **first[1])
    after = LocalJob(builder or first[0], RECORDS, **first[1] | edit)

    require_same_columns({}, after.roles, before.fields)  # as for a checkpoint that has no such record
    if message:
        with pytest.raises(ConfigError, match=message):
            require_same_columns(before.roles, after.roles, before.fields)
    else:
        require_same_columns(before.roles, after.roles, before.fields)


def test_classes_for_one_of_several_joined_columns_are_refused():
    with pytest.raises(ConfigError, match="`classes` must be the same"):
        LocalJob(side_by_side, RECORDS, inputs=["a", "pet"], label=["y", "z"], classes={"pet": ["cat"]})


def test_nested_inputs_with_one_key_read_their_dotted_columns():
    def build():
        inputs = {side: {"id": keras.Input((1,))} for side in ("user", "item")}
        return compiled(inputs, layers.Dense(1)(inputs["user"]["id"] - inputs["item"]["id"]))

    job = LocalJob(build, [{"user": {"id": 1}, "item": {"id": 2}, "y": 0}])

    assert [column.name for column in job.signature.columns] == ["item.id", "user.id", "y"]


def fixed_batch(make):
    def build():
        x = keras.Input(batch_shape=(4, 3, 1), name="x")
        return compiled(x, layers.Dense(1)(make()(x)))

    return build


def test_a_fixed_batch_size_is_refused_only_where_the_model_depends_on_it():
    records = [{"x": [1.0, 2.0, 3.0], "y": 0}] * 5

    assert LocalJob(fixed_batch(layers.Flatten), records, batch_size=4).train(records).trained == 5
    with pytest.raises(ConfigError, match="'lstm' is stateful"):
        LocalJob(fixed_batch(lambda: layers.LSTM(2, stateful=True)), records, batch_size=4)
    with pytest.raises(ConfigError, match="only on minibatches of 4 rows"):
        LocalJob(fixed_batch(lambda: lambda x: keras.ops.reshape(x, (4, 3))), records, batch_size=4)


def subclassed(call):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.out = layers.Embedding(4, 1), layers.Dense(1, kernel_initializer="ones")

        def call(self, inputs):
            return self.out(tf.cast(call(self, inputs["a"], inputs["b"]), tf.float32))

    def build():
        (model := Subclassed()).compile("sgd", "mse")
        return model

    return build


@pytest.mark.parametrize(
    ("call", "floats"),
    [
        (lambda model, a, b: tf.cast(a - 1, tf.float32) + model.embed(b)[:, 0], ["a"]),
        (lambda model, a, b: tf.concat([a / 100, b / 7], 1), ["a", "b"]),
        (lambda model, a, b: a - b, []),
        (lambda model, a, b: tf.concat([a - 1_700_000_000, b % 7], 1), []),
        (lambda model, a, b: tf.cast(a, tf.float64) - tf.cast(b, tf.float64), []),
    ],
)
def test_whole_numbers_in_the_sample_keep_out_later_fractions_only_where_every_digit_counts(call, floats):
    job = LocalJob(subclassed(call), RECORDS, inputs=["a", "b"])

    assert [name for name in "ab" if not job.reasons([RECORDS[0] | {name: 1.5}])] == floats


def test_whole_numbers_that_are_read_as_floats_are_served_as_either(tmp_path):
    job = LocalJob(subclassed(lambda model, a, b: tf.concat([a, b * 10], 1)), RECORDS, inputs=["a", "b"])
    saved = job.export(tmp_path / "saved")

    loaded = tf.saved_model.load(saved)
    serve = loaded.signatures["serving_default"]
    assert serve(a=tf.constant([[1]], tf.int64), b=tf.constant([[2]], tf.int64))["output_0"] == 21
    assert predictions(saved, [{"a": 1.5, "b": 2}]) == [21.5]
