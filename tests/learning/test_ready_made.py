"""The ready-made models, from raw records to a served request."""

import json
import subprocess
import sys
from functools import wraps

import numpy as np
import pytest
import tensorflow as tf

from streamfit import ConfigError, layers, models
from streamfit.layers.metrics import LogitAUC
from streamfit.layers.scaler import Scaler
from streamfit.learning.models import check_arguments, takes_features
from streamfit.learning.warm_start import load_weights
from streamfit.serving.raw_values import converted
from streamfit_connectors.records.conform import conform_objects
from streamfit_connectors.records.contract import Column
from tests.learning.harness import Job, settings
from tests.learning.local import LocalJob, predictions
from tests.learning.test_id_embedding import assert_same_state, records
from tests.support import chosen_features
from tests.unit.records import writers

PRICE = "Price (€/kg)"
LABELS = ["clicked", "size", PRICE]
SMALL = {"capacity": 2000}


def events(count, seed=0):
    """Each feature alone decides a share of the click, and each is sometimes missing."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        signs, user, x = random.choice([-1, 1], 7).tolist(), int(random.integers(10)), float(random.normal())
        features = {
            "user": {"id": 10**12 + 2 * user + (signs[0] > 0)},
            "viewed": [7] * int(random.integers(3)) + [100 + signs[1]],
            "query": f"Buy, {'RED' if signs[2] > 0 else '青'} shoes {user}",
            "shown": f"2024-03-{user + 1:02}T{12 + 6 * signs[3]:02}:30:00+01:00",
            "vector": [signs[4] * 1e-4, 3.5],
            "mobile": signs[5] > 0,
            "bytes": 1e9 + 1e8 * signs[6] + 0.5,
        }
        present = {name: value for name, value in features.items() if random.random() > 0.03}
        yield present | {
            "x": x,
            "clicked": int(sum(signs) > 0),
            "size": "SML"[(x > -0.5) + (x > 0.5)],
            PRICE: 5e5 + 1e4 * x,
        }


@pytest.fixture(scope="module")
def trained():
    features = {"viewed": {"kind": "ids", "max_length": 2}, "user.id": {"kind": "id", "min_count": 2, "capacity": 50}}
    keywords = {"label": LABELS, "batch_size": 256, "options": SMALL, "features": features, "fill": {"x": 0.25}}
    job = LocalJob(models.auto, list(events(300)), **keywords)
    job.train(list(events(1024)), xla=True)
    return job


def test_auto_has_learned_every_kind_and_task_from_a_thousand_rows_in_the_fast_loop(trained):
    scores = trained.score(list(events(500, seed=1))).scores

    assert trained.learner._loop.xla_obstacle is None
    assert scores["clicked_auc"] > 0.97  # it would be 0.95 at most without any one feature
    assert scores["size_accuracy"] > 0.85
    assert scores[f"{PRICE}_mae"] < 2000
    assert scores["clicked_loss"] == pytest.approx(scores["clicked_log_loss"])


@pytest.mark.parametrize("builder", [models.linear, models.dcn])
def test_the_others_learn_them_too(builder):
    job = LocalJob(builder, list(events(300)), label=LABELS, batch_size=64, options=SMALL)
    job.train(list(events(3200)))

    scores = job.score(list(events(500, seed=1))).scores

    assert scores["clicked_auc"] > 0.97
    assert scores["size_accuracy"] > 0.85
    assert scores[f"{PRICE}_mae"] < 3500  # predicting the mean would give 8,000


SERVE = """
import json, sys
sys.modules["streamfit"] = sys.modules["keras"] = None
import tensorflow as tf
served, (columns, examples) = tf.saved_model.load(sys.argv[1]).signatures, json.load(sys.stdin)
specs = served["serving_default"].structured_input_signature[1]
raw = served["serving_default"](**{name: tf.constant(columns[spec.name], spec.dtype) for name, spec in specs.items()})
parsed = served["serve_examples"](examples=tf.constant(list(map(bytes.fromhex, examples))))
print(json.dumps([{name: each.numpy().tolist() for name, each in found.items()} for found in (raw, parsed)]))
"""


def test_plain_tensorflow_serves_raw_values_and_examples_as_the_trainer_scores_them(trained, tmp_path):
    rows = [*events(40, seed=2), {"clicked": 1, "size": "S", PRICE: 1.0}]
    flat = [{"user.id": row.get("user", {}).get("id"), **row, "user": None} for row in rows]
    names = list(trained.features)
    whole = [at for at, row in enumerate(flat) if all(row.get(name) is not None for name in names)]
    whole = [at for at in whole if len(flat[at]["viewed"]) == 3]
    examples = [writers.example({name: row.get(name) for name in names}).hex() for row in flat]
    request = json.dumps([{name: [flat[at][name] for at in whole] for name in names}, examples])
    saved = trained.export(tmp_path / "saved")

    answer = subprocess.run([sys.executable, "-c", SERVE, saved], input=request, capture_output=True, text=True)

    assert not answer.returncode, answer.stderr
    raw, parsed = json.loads(answer.stdout)
    chances, scores = np.ravel(parsed["clicked"]), trained.score(rows).scores
    clicked, prices = (np.array([row[name] for row in rows]) for name in ("clicked", PRICE))
    assert -np.log(np.where(clicked, chances, 1 - chances)).mean() == pytest.approx(
        scores["clicked_log_loss"], rel=1e-4
    )
    assert np.abs(np.ravel(parsed[PRICE]) - prices).mean() == pytest.approx(scores[f"{PRICE}_mae"], rel=1e-4)
    assert len(whole) > 5
    np.testing.assert_allclose(np.ravel(raw["clicked"]), chances[whole], atol=1e-5)
    np.testing.assert_allclose([each["clicked"] for each in predictions(saved, rows)], chances, atol=1e-5)


def test_a_saved_model_reads_times_as_the_decoders_do():
    texts = [
        "2024-02-29",
        "1969-12-31 23:59",
        "2100-03-01T01:02:03.25Z",
        "2023-01-15T08:00:00-0530",
        "2023-07-01T08+02",
    ]
    others = ["2024-01-01T10:00:00.500000000Z", "1700000000", "-86400", "1.7e9", ""]
    column = Column("t", "float64", fill="NaN", form="time")
    expected = conform_objects([{"t": each} for each in [*texts, *others]], [column]).rows["t"].to_numpy()

    found = converted(tf.constant([*texts, *others]), column, "float64")

    np.testing.assert_array_equal(found, expected)
    assert np.isnan(converted(tf.constant(["2024-13-45", "0000-00-00 00:00:00"]), column, "float64")).all()


@pytest.mark.parametrize(
    ("text", "day_first", "iso"),
    [
        ("2016/01/02 00:47:36", None, "2016-01-02T00:47:36"),
        ("2016.1.2", True, "2016-01-02"),
        ("2016-01-02 3:04:05.5 UTC", None, "2016-01-02T03:04:05.500"),
        ("2016-01-02 03:04:05 -0500", None, "2016-01-02T08:04:05"),
        ("2016-01-02 03:04:05 +01", None, "2016-01-02T02:04:05"),
        ("1/2/2016, 8:00:00\u202fPM", False, "2016-01-02T20:00"),
        ("01.02.2016 23:00", True, "2016-02-01T23:00"),
        ("1/2/2016 8:26", False, "2016-01-02T08:26"),
        ("12/31/2016, 11:04:05 PM", False, "2016-12-31T23:04:05"),
        ("1/2/2016 12:30 am", False, "2016-01-02T00:30"),
        ("1/2/2016 12:30PM", False, "2016-01-02T12:30"),
        ("1/2/2016 13:30 PM", False, None),
        ("13/2/2016", False, None),
        ("1/2/2016", None, None),
        ("1/2/16", True, None),
    ],
)
def test_other_spellings_of_a_time_are_read_alike_in_training_and_in_serving(text, day_first, iso):
    column = Column("t", "float64", fill="NaN", form="time", day_first=day_first)
    expected = [np.datetime64(iso, "ms").astype(np.int64) / 1000] if iso else []

    assert conform_objects([{"t": text}], [column]).rows["t"].to_pylist() == expected
    np.testing.assert_array_equal(converted(tf.constant([text]), column, "float64"), expected or [np.nan])


def test_two_workers_learn_what_one_does(nodes):
    random = np.random.default_rng(0)
    data = {"user": random.integers(9, size=90), "x": random.lognormal(size=90), "y": random.normal(size=90)}
    keywords = {"batch_size": 16, "options": {"capacity": 30}}
    alone = LocalJob(models.auto, records(data), **keywords)
    alone.train(records(data))
    job = Job(nodes(2), models.auto, data, chosen_features(records(data), settings()), **keywords)

    report = job.train(data, splits=[1, 89])

    assert report.id_tables["ids"]["evictions"] > 0
    # The solver magnifies rounding: reversing the rows of each minibatch moves its weights by 0.3%.
    assert_same_state(job.state(), alone.state(), tolerance=1e-2)


def test_auto_follows_a_rule_that_turns_round_and_numbers_that_wake_up_or_change_units():
    random = np.random.default_rng(0)

    def rows(count, sign=1, unit=1.0, awake=0):
        x, late = random.normal(size=(2, count))
        return records({"x": unit * (x + 5), "late": 7.5 + awake * 1e5 * late, "y": (sign * x + awake * late > 0) * 1})

    job = LocalJob(models.auto, rows(50), batch_size=256, options=SMALL)
    job.train(rows(20_480))

    for change in ({"sign": -1}, {"sign": -1, "unit": 1e6}, {"sign": -1, "unit": 1e-3, "awake": 1}):
        during = job.train(rows(10_240, **change))
        assert (during.skipped, during.scores["loss"] < 1) == (0, True), change
        assert job.score(rows(500, **change)).scores["auc"] > 0.98, change


def test_a_scaler_is_not_thrown_by_an_outlier_a_large_mean_or_single_rows():
    scaler, random = Scaler(["outlier", "offset"], None, limit=20, far=20, start_rows=0), np.random.default_rng(0)
    step = tf.function(lambda values: scaler(values, training=True))

    for number in range(600):
        values = random.normal([0, 1e6], [1, 10], (1, 2))
        step(tf.constant(np.add(values, [3e38 * (number == 500), 0]), tf.float32))

    np.testing.assert_allclose(scaler.moments()[1], [1, 10], rtol=0.4)


def test_a_number_is_soon_predicted_again_after_an_early_outlier_and_after_changes_of_its_units():
    random = np.random.default_rng(0)

    def rows(count, unit=1.0):
        x = random.normal(size=count)
        return records({"x": x, "y": unit * (50 + x + random.normal(0, 0.1, count))})

    job = LocalJob(models.auto, rows(50), batch_size=256, options=SMALL)
    job.train([{"x": 999_999_999.0, "y": 999_999.0}, *rows(255)])

    for unit in (1, 10, 1e4, 1):
        job.train(rows(4096, unit))
        assert job.score(rows(500, unit)).scores["mae"] < 0.3 * unit, unit  # predicting the mean would give 0.8


def test_a_warm_start_refuses_features_in_another_order(tmp_path):
    first, second = (
        models.linear(layers.Features(dict.fromkeys(each, "number"), {"y": "binary"})) for each in ("ab", "ba")
    )
    first.save(tmp_path / "first.keras")

    load_weights(first, tmp_path / "first.keras")
    with pytest.raises(ConfigError, match=r"the file has a \(number\), b \(number\), y \(binary\); the job has b"):
        load_weights(second, tmp_path / "first.keras")


def test_the_auc_ranks_small_chances():
    metric = LogitAUC()

    metric.update_state(tf.constant([0, 0, 1, 0, 1]), tf.constant([[1e-5], [1e-4], [5e-4], [1e-3], [2e-3]]))

    assert float(metric.result()) == pytest.approx(5 / 6)


def own(features, units=4):
    import keras

    inputs = layers.inputs(features)
    both = keras.ops.concatenate([layers.Numbers(features)(inputs), layers.Ids(features, 1, 9)(inputs)[..., 0]], 1)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(units)(both)))
    model.compile("adam", "mse")
    return model


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_a_builder_of_ones_own_gets_features_and_options_and_is_served_alike(tmp_path):
    rows = [{"amounts": [0.5] * (row % 3), "account": 123456789.0 + row % 2, "y": row % 2 + 0.5} for row in range(9)]
    job = LocalJob(own, rows, options={"units": 7}, features={"amounts": {"kind": "numbers", "max_length": 2}})

    report = job.train([*rows, {"y": 1.0}])

    assert (report.trained, report.id_tables["ids"]["size"]) == (10, 3)
    assert job.model.layers[-2].units == 7
    served = tf.saved_model.load(job.export(tmp_path / "saved"))
    for account in (123456789, 123456790):
        request = {"amounts": [1.5] * 7, "account": account}
        raw = served.serve({"amounts": tf.constant([[1.5] * 7]), "account": tf.constant([account], tf.float64)})
        parsed = served.serve_examples(tf.constant([writers.example(request)]))
        squared = pytest.approx(job.score([request | {"y": 0.0}]).scores["loss"], rel=1e-5)
        assert [float(each[0, 0]) ** 2 for each in (raw, parsed)] == [squared] * 2


@pytest.mark.parametrize("builder", [lambda features=None: 0, lambda features=("a",): 0, wraps(own)(lambda: 0)])
def test_a_builder_that_can_do_without_features_is_called_without(builder):
    check_arguments(builder, settings())

    assert not takes_features(builder, settings())


@pytest.mark.parametrize(
    ("builder", "keywords", "message"),
    [
        (own, {"options": {"unit": 1}}, "`own` has no option `unit`. Did you mean `units`"),
        (lambda: None, {"features": {"x": "id"}}, r"no parameter `features`, so \[features\] would have no effect"),
        (lambda size: None, {}, r"missing a required argument: 'size'. \[model.options\]"),
    ],
)
def test_arguments_that_do_not_fit_the_builder_are_refused(builder, keywords, message):
    with pytest.raises(ConfigError, match=message):
        check_arguments(builder, settings(**keywords))
