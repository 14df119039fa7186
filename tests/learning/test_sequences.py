"""Lists of any length are padded and masked, and no row's result depends on its neighbours."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from streamfit import ConfigError
from tests.learning.harness import Job
from tests.learning.local import LocalJob, assert_same_model, compiled, predictions
from tests.learning.reference import assert_same_weights, built

ITEMS = [[3], [1, 2], [4, 0, 5], [1, 2, 3, 4, 5, 6, 7], [], [2, 2], [7, 6, 5, 4], [0]]
RECORDS = [{"items": items, "y": float(index % 2)} for index, items in enumerate(ITEMS)]


def padded(lists, length=None):
    return keras.utils.pad_sequences(lists, length, padding="post")


def stack(*makers, shape=(None,), dtype="int32", loss="mse"):
    def build():
        output = items = keras.Input(shape, dtype=dtype, name="items")
        for make in makers:
            output = make()(output)
        return compiled(items, output, loss)

    return build


def masked():
    return layers.Embedding(8, 3, mask_zero=True)


def unmasked():
    return layers.Embedding(8, 3, embeddings_initializer="normal")


def head():
    return layers.Dense(1)


average = layers.GlobalAveragePooling1D
convolved = stack(unmasked, lambda: layers.Conv1D(2, 3), layers.GlobalMaxPooling1D, head)


def step_row_by_row(model, rows):
    """One step of SGD on the mean loss, in which each row is given to the model alone, so nothing is padded."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean([(model(tf.constant([x]))[0, 0] - y) ** 2 for x, y in rows])
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def test_lists_train_as_padded_minibatches_do_in_keras_with_one_trace():
    records = [each for each in RECORDS if any(each["items"])]
    builder = stack(masked, average, head)
    job, expected = LocalJob(builder, records, batch_size=2), built(builder)

    report = job.train(records, xla=True)

    for pair in (records[at : at + 2] for at in range(0, len(records), 2)):
        expected.train_on_batch(padded([each["items"] for each in pair]), np.array([each["y"] for each in pair]))
    assert_same_model(job.model, expected)
    assert (report.trained, job.learner.traces) == (6, 1)
    assert job.train(RECORDS, xla=True).trained == 8, "Keras's average of no steps is NaN"
    assert job.learner.traces == 1


def test_empty_lists_are_scored_by_the_export(tmp_path):
    job = LocalJob(stack(masked, average, lambda: layers.Dense(1, bias_initializer="ones")), RECORDS)

    assert predictions(job.export(tmp_path / "saved"), [{"items": []}, {"items": [0]}]) == [1, 1]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.out = unmasked(), average(), head()

    def call(self, items):
        return self.out(self.pool(self.embed(items)))


def undeclared(make):
    def build():
        (model := make()).compile(keras.optimizers.SGD(0.1), "mse")
        return model

    return build


WORDS = ["", *"abcdefg"]
MODELS = {
    "ids": (stack(unmasked, average, head), int, [0]),
    "sequential": (undeclared(lambda: keras.Sequential([unmasked(), average(), head()])), int, [0]),
    "subclassed": (undeclared(Subclassed), int, [0]),
    "strings": (stack(lambda: layers.Hashing(8), unmasked, average, head, dtype="string"), WORDS.__getitem__, [""]),
    "multi-hot": (
        stack(lambda: layers.Hashing(32, output_mode="multi_hot"), head, dtype="string"),
        WORDS.__getitem__,
        [""],
    ),
    "steps": (stack(lambda: layers.SimpleRNN(2), head, shape=(None, 2), dtype="float32"), lambda n: [n / 4, 0.0], None),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_makes_no_mask_is_given_one_and_zero_is_a_value(name, tmp_path):
    builder, value, empty = MODELS[name]
    records = [each | {"items": list(map(value, each["items"]))} for each in RECORDS if each["items"] or empty]
    rows = [(each["items"] or empty, each["y"]) for each in records]
    job, expected = LocalJob(builder, records), built(builder)

    job.train(records)

    step_row_by_row(expected, rows)
    assert_same_model(job.model, expected)
    assert job.signature.warning is None
    alone = [float(expected(tf.constant([x]))[0, 0]) for x, _ in rows]
    assert predictions(job.export(tmp_path / "saved"), records) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("make", [lambda: layers.IntegerLookup(vocabulary=[2**24 + 1]), lambda: layers.Hashing(8)])
def test_ids_that_a_model_with_no_input_looks_up_keep_every_digit(make):
    records = [{"items": [2**24 + 1, 2**40 + 1], "y": 0}, {"items": [5], "y": 0}]
    job = LocalJob(undeclared(lambda: keras.Sequential([make(), unmasked(), average(), head()])), records)

    assert job.signature.inputs["items"].dtype == "int64"
    assert job.decode(records).rows["items"].to_pylist() == [each["items"] for each in records]


def test_a_model_that_sees_padding_gets_the_same_amount_in_training_and_serving(tmp_path):
    job, expected = LocalJob(convolved, RECORDS, max_length=9), built(convolved)

    job.train(RECORDS)

    expected.train_on_batch(padded(ITEMS, 9), np.array([each["y"] for each in RECORDS]))
    assert_same_model(job.model, expected)
    assert job.signature.warning is None
    found = predictions(job.export(tmp_path / "saved"), RECORDS)
    assert found == pytest.approx(expected(padded(ITEMS, 9)).numpy()[:, 0], abs=1e-5)


def test_without_max_length_such_a_model_gets_a_warning_and_each_row_is_still_scored_alone(tmp_path):
    job = LocalJob(convolved, RECORDS, batch_size=2)

    assert job.train(RECORDS).trained == 8

    assert "does not mask the padding of items" in job.signature.warning
    alone = [float(job.model(padded([each], max(len(each), 3)))[0, 0]) for each in ITEMS]
    assert predictions(job.export(tmp_path / "saved"), RECORDS) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_padding_that_the_initial_weights_hide_behind_a_maximum_is_noticed(sign):
    def rising():
        return layers.Embedding(8, 1, embeddings_initializer=keras.initializers.Constant(sign * np.arange(8)[:, None]))

    assert LocalJob(stack(rising, layers.GlobalMaxPooling1D, head), RECORDS).signature.warning


def test_a_label_for_each_step_counts_only_the_rows_own_steps(tmp_path):
    builder = stack(unmasked, lambda: layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy")
    records = [{"items": each, "y": [n % 3 for n in each], "w": 1.0 + row} for row, each in enumerate(ITEMS)]
    job, expected = LocalJob(builder, records, weight="w"), built(builder)
    steps = {key: np.concatenate([each[key] for each in records])[:, None].astype(int) for key in ("items", "y")}
    weights = np.repeat([each["w"] for each in records], list(map(len, ITEMS)))[:, None]

    scored = job.score(records).scores["loss"]
    job.train(records)

    assert scored == pytest.approx(expected.train_on_batch(steps["items"], steps["y"], weights), rel=1e-5)
    assert_same_model(job.model, expected)
    assert job.reasons([{"items": [1, 2], "y": [1], "w": 1}]) == ["y has length 1, and items has 2"]
    assert [len(each) for each in predictions(job.export(tmp_path / "saved"), records)] == [3 * len(x) for x in ITEMS]


def large_table():
    return layers.Embedding(100_000, 3, embeddings_initializer="normal")


@pytest.mark.parametrize("per_step", [False, True])
def test_several_workers_make_the_steps_of_one_also_on_a_large_table(nodes, per_step):
    builder = stack(large_table, head) if per_step else stack(large_table, average, head)
    records = [{"items": each, "y": [n / 4 for n in each] if per_step else len(each) / 4} for each in [*ITEMS, [9]]]
    data = {"items": np.array([each["items"] for each in records], object)}
    data["y"] = np.array([each["y"] for each in records], object if per_step else float)
    job, alone = Job(nodes(2), builder, data, batch_size=4), LocalJob(builder, records, batch_size=4)

    assert job.train(data, splits=[5, 4]).trained == alone.train(records).trained == 9

    assert_same_weights(job.state(), alone.model)
    assert job.ask(lambda learner: learner.traces) == 1
    assert len(job.delta(1)["model-0001"]) < 1000


def test_lists_that_the_model_joins_step_by_step_must_be_equally_long():
    def build():
        inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("a", "b", "c")}
        a, b, c = (masked()(each) for each in inputs.values())
        return compiled(inputs, head()(layers.Concatenate()([average()(layers.Concatenate()([a, c])), average()(b)])))

    records = [{"a": [1, 2], "b": [1], "c": [3, 4], "y": 0}, {"a": [1], "b": [1], "c": [3, 4], "y": 0}]

    assert LocalJob(build, records).reasons(records) == ["c has length 2, and a has 1"]


def test_a_long_list_is_rejected_or_cut_and_a_missing_one_may_be_empty():
    builder, records = stack(masked, average, head), [{"items": [1, 2, 3], "y": 0}, {"y": 0}]

    assert "over `max_length` (1024)" in LocalJob(builder, RECORDS).reasons([{"items": [1] * 1025, "y": 0}])[0]
    job = LocalJob(builder, RECORDS, max_length=2, truncate="start", fill={"items": []})
    assert job.decode(records).rows["items"].to_pylist() == [[2, 3], []]
    with pytest.raises(ConfigError, match="`fill` gives items a list of 0 values, and the model takes 3"):
        LocalJob(stack(head, shape=(3,), dtype="float32"), records, fill={"items": []})


class Picks(keras.Model):
    def __init__(self):
        super().__init__()
        self.out = head()

    def call(self, x):
        return self.out(x[:, 2, None])


@pytest.mark.parametrize(
    "builder",
    [
        undeclared(Picks),
        undeclared(lambda: keras.Sequential([head()])),
        stack(lambda: layers.Reshape((3,)), head, dtype="float32"),
    ],
)
def test_a_vector_that_is_not_a_sequence_keeps_its_length(builder):
    records = [{"items": [1.0, 2.0, 3.0], "y": 0}, {"items": [1.0, 2.0], "y": 0}]

    assert LocalJob(builder, records[:1]).reasons(records) == ["items has 2 values instead of 3"]
