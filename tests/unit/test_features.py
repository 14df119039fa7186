"""How a job's features and labels are declared, inferred and kept."""

import datetime as dt
import json

import numpy as np
import pyarrow as pa
import pytest

from streamfit import ConfigError, InputError
from streamfit.config.job import load_job
from streamfit.config.keywords import settings_from_keywords
from streamfit.features.choosing import kept
from streamfit.features.columns import column_of
from streamfit.features.labels import choose_label, leaks
from streamfit.features.profile import profiles_of, surveyed_columns
from streamfit.protocol.features import Feature, Label
from streamfit_connectors.records.conform import conform, conform_objects
from streamfit_connectors.records.formats import FormatOptions, make_format
from streamfit_connectors.records.infer import infer_objects
from tests.support import chosen_features

ROWS = range(1200)


def settings(**keywords):
    return settings_from_keywords({"checkpoint": "unused", "label": "y"} | keywords)


def chosen(columns, **keywords):
    columns = {"y": lambda row: row % 2} | columns
    return chosen_features([{name: make(row) for name, make in columns.items()} for row in ROWS], settings(**keywords))


def measured(records):
    fields = infer_objects(records)
    return profiles_of(fields, pa.Table.from_batches([conform_objects(records, surveyed_columns(fields)).rows]))


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("price", lambda row: row / 7, "number"),
        ("as_text", lambda row: f"{row / 4:.2f}" if row % 20 else "?", "number"),
        ("nanos", lambda row: f"2024-01-01T10:00:00.{row:09}Z", "time"),
        ("flag", lambda row: row % 3 == 0, "number"),
        ("constant", lambda row: 5, "number_or_id"),
        ("channel", lambda row: row % 40, "number_or_id"),
        ("userId", lambda row: row % 40, "id"),
        ("CustomerID", lambda row: float(row % 40) if row % 4 else None, "id"),
        ("paid", lambda row: row % 40, "number_or_id"),
        ("stock", lambda row: row % 40 if row < 1100 else "85123A", "id"),
        ("country", lambda row: ("United Kingdom", "France")[row % 2], "id"),
        ("request", lambda row: f"{row * 7919:08x}-ab", None),
        ("line", lambda row: row + 1, None),
        ("shuffled_line", lambda row: row * 7919 % 1201, None),
        ("id_str", lambda row: 10**17 + row * 7919 % 1201 * 10**9, None),
        ("replied_to", lambda row: 10**17 + row % 40, "id"),
        ("mass", lambda row: 1e26 * (1 + row * 7919 % 1201), "number"),
        ("build", lambda row: f"15.{1 + row % 3}.{2500 + row % 20}", "id"),
        ("release", lambda row: f"2024.3.{1 + row % 5}", "id"),
        ("bytes_sent", lambda row: row * 7919 % 100_003, "number"),
        ("query", lambda row: f"red shoes size {row}", "text"),
        ("genres", lambda row: "Action|Drama|War", "text"),
        ("shown", lambda row: f"2024-03-01T10:{row % 60:02}:00+01:00", "time"),
        ("day", lambda row: dt.date(2024, 1, 1 + row % 28), "time"),
        ("created_at", lambda row: 1_700_000_000_000 + row, "time"),
        ("wait_time", lambda row: row % 90, "number_or_id"),
        ("viewed", lambda row: [1000 + row] * (row % 4), "ids"),
        ("tags", lambda row: json.dumps(["a", "b"][: row % 3]), "ids"),
        ("embedding", lambda row: [row / 3, 0.5], "vector"),
        ("pixels", lambda row: [row % 256, 3], "vector"),
        ("amounts", lambda row: [0.5] * (row % 3), "numbers"),
        ("photo", lambda row: b"\x89", None),
    ],
)
def test_a_kind_is_inferred_from_the_values_and_the_name(name, make, kind):
    assert getattr(chosen({name: make}).get(name), "kind", None) == kind


@pytest.mark.parametrize(
    ("values", "keywords", "expected"),
    [
        ([False, True], {}, {"task": "binary"}),
        ([0], {}, {"task": "binary"}),
        (["yes", "no"], {}, {"task": "binary", "classes": ("no", "yes")}),
        ([1, -1], {}, {"task": "binary", "classes": ("-1", "1")}),
        ([0, 1, 2], {}, {"task": "classes", "size": 3}),
        ([0, 1, 2], {"task": "regression"}, {"task": "regression"}),
        ([*[0, 1] * 150, *[2] * 60, *[3] * 9, 4], {}, {"task": "regression"}),
        ([1, 2, 5], {}, {"task": "regression"}),
        ([1.0, 2.0, 5.0], {"task": {"y": "classes"}}, {"task": "classes", "size": 3, "classes": ("1", "2", "5")}),
        (["a"], {"classes": ["c", "b", "a"]}, {"task": "classes", "size": 3, "classes": ("c", "b", "a")}),
    ],
)
def test_a_task_is_inferred_unless_it_is_set(values, keywords, expected):
    features = chosen({"x": float, "y": lambda row: values[row % len(values)]}, **keywords)

    assert features.labels == {"y": Label(column="y", **expected)}


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        (1, None, r"only one value so far.*`classes`"),
        (3, "binary", "3 different values in 1,200 records, so its task cannot be binary"),
        (3, "regression", "holds text, such as 'v0', and regression needs numbers"),
        (600, None, "600 different values in 1,200 records, so they look like ids"),
    ],
)
def test_a_label_that_does_not_suit_its_task_is_refused(values, task, message):
    profiles = measured([{"y": f"v{row % values}"} for row in ROWS])

    with pytest.raises(InputError, match=message):
        choose_label(profiles["y"], task)


def test_declarations_beat_inference_and_may_name_nested_and_later_fields(tmp_path):
    (tmp_path / "job.toml").write_text(
        '[model]\nbuilder = "m:f"\nlabel = "y"\n[model.options]\nhidden = [8]\n[source]\npath = "d"\n'
        '[checkpoint]\npath = "c"\n[features]\nuser.age = "number"\nuser.id = { kind = "id", min_count = 2 }\n'
        'Viewed = { kind = "ids", share = "user.id" }\nnoise = "ignore"\ncoupon = "id"\n'
    )
    job = load_job(tmp_path / "job.toml")
    records = [{"y": 1, "noise": 1.5, "x": 0.5, "viewed": [1], "user": {"id": 3, "age": 30}}]

    assert job.settings.model.options == {"hidden": [8]}
    assert dict(chosen_features(records, job.settings)) == {
        "x": Feature(kind="number", dtype="float64"),
        "viewed": Feature(kind="ids", share="user.id", dtype="int64"),
        "user.id": Feature(kind="id", min_count=2, dtype="int64"),
        "user.age": Feature(kind="number", dtype="int64"),
        "coupon": Feature(kind="id"),
    }


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"item": "idd"}, r"'item' has the kind 'idd'.*Did you mean `ids?`"),
        ({"item": {"min_count": 2}}, "'item': kind: is required"),
        ({"item": {"kind": "id", "mincount": 2}}, "Did you mean `min_count`"),
        ({"item": {"kind": "id", "capacity": 0}}, "capacity: should be greater than 0"),
        ({"price": {"kind": "number", "min_count": 2}}, "`min_count` applies to the kind"),
        ({"item": {"kind": "id", "share": "price"}}, "can only share the table of a feature of the kind id or ids"),
        ({"price": "vector"}, "how many numbers 'price' holds"),
        ({"y": "number"}, "'y' is a label"),
        ({"prize": "number"}, "no column 'prize'. Did you mean price"),
    ],
)
def test_a_faulty_declaration_is_named(features, message):
    with pytest.raises((ConfigError, InputError), match=message):
        chosen({"item": str, "price": lambda row: row / 3}, features=features)


def test_a_restart_keeps_the_features_and_refuses_another_meaning():
    saved = chosen({"item": lambda row: row % 9, "price": lambda row: row / 3, "line": int}).to_json()
    edited = {"price": "number", "line": "ignore", "item": {"kind": "number_or_id", "expire_after": 5}}

    assert kept(saved, settings()).to_json() == saved
    assert [(name, each.expire_after) for name, each in kept(saved, settings(features=edited)).items()] == [
        ("item", 5),
        ("price", None),
    ]
    for change, message in [
        ({"features": {"item": "id"}}, "item: was number_or_id, is now id"),
        ({"features": {"line": "number"}}, "line: was no feature, is now number"),
        ({"inputs": ["item"]}, "price: was number, is now not among `inputs`"),
        ({"task": "regression"}, "y: its task was binary, is now regression"),
        ({"label": "price"}, "y: was a label"),
    ]:
        with pytest.raises(ConfigError, match=message):
            kept(saved, settings(**change))


def test_only_a_column_that_gives_the_label_away_is_warned_of():
    random = np.random.default_rng(0)
    records = [
        {
            "y": int(x > 2),
            "delay": x,
            "hint": x + noise,
            "closed": "2024-01-01" if x > 2 else None,
            "user": f"u{row % 900}",
        }
        for row, (x, noise) in enumerate(random.normal(size=(3000, 2)).tolist())
    ]

    warnings = leaks(chosen_features(records, settings()), measured(records))

    assert [each.partition(" gives the label y away")[0] for each in warnings] == ["delay", "closed"]


def decoded(kind, dtype, values):
    """What becomes of the values as Arrow data, as JSON and as CSV, which must agree."""
    column = column_of("v", Feature(kind=kind, dtype=dtype))
    runs = [conform(pa.record_batch({"v": pa.array(values)}), [column])] if len(set(map(type, values))) < 3 else []
    texts = {
        "json": [json.dumps({} if each is None else {"v": each}, default=str) for each in values],
        "csv": [f"1,{'' if each is None else each}" for each in values],
    }
    for form, lines in texts.items():
        decoder = make_format(FormatOptions(format=form, columns=("n", "v") if form == "csv" else None))
        runs.append(decoder.read_values(pa.array(lines * 30, pa.binary()), [column]))
    assert not [reject for run in runs for reject in run.rejects]
    first, *others = (str(run.rows.column(0)[: len(values)].to_pylist()) for run in runs)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize(
    ("kind", "dtype", "values", "expected"),
    [
        ("number", "float64", [1.5, None, float("inf"), float("nan")], "[1.5, nan, nan, nan]"),
        ("number_or_id", "int64", [31198570044, None], "[31198570044.0, nan]"),
        ("id", "int64", [17850.0, None, float("nan"), 2.5], "['17850', '', '', '2.5']"),
        ("id", "int64", [2**62 + 1, None], "['4611686018427387905', '']"),
        ("id", "int64", [7, 8.0, "85123A"], "['7', '8', '85123A']"),
        ("id", "string", ["1.0", "NA", "007"], "['1.0', 'NA', '007']"),
        ("time", "string", ["1970-01-02", "1970-01-01T02:00:00+01:00", "NA", None], "[86400.0, 3600.0, nan, nan]"),
        ("time", "timestamp", [dt.datetime(1970, 1, 1, 0, 1), None], "[60.0, nan]"),
        ("time", "int64", [1_700_000_000_000, None], "[1700000000000.0, nan]"),
    ],
)
def test_a_value_means_the_same_in_every_format(kind, dtype, values, expected):
    assert decoded(kind, dtype, values) == expected


def test_a_value_that_is_neither_missing_nor_of_its_kind_is_rejected():
    columns = [column_of("n", Feature(kind="number")), column_of("t", Feature(kind="time"))]

    run = conform_objects([{"n": "many"}, {"t": "1/2/2024"}, {}], columns)

    assert [each.reason for each in run.rejects] == [
        "n: 'many' is not a number",
        "t: '1/2/2024' is not an ISO 8601 timestamp of the years 1 to 9999 (if the year is last, set the feature's "
        "`day_first`)",
    ]
    assert len(run.rows) == 1


@pytest.mark.parametrize(
    ("spelling", "kind", "day_first"),
    [("2024/1/{}", "time", None), ("{}.01.2024 8:00", "time", True), ("1/{}/2024 8:00 PM", "time", False)],
)
def test_the_order_of_day_and_month_is_inferred_only_where_the_values_show_it(spelling, kind, day_first):
    clear, early = (chosen({"t": lambda row, days=days: spelling.format(1 + row % days)})["t"] for days in (31, 12))

    assert (clear.kind, clear.day_first) == (kind, day_first)
    assert (early.kind, early.day_first) == ("time" if day_first is None else "text", None)


def test_a_strong_measure_of_a_number_is_no_leak_and_its_copy_is():
    draws = np.random.default_rng(0).normal(size=(3000, 2)).tolist()
    records = [{"y": x, "size": x + noise / 5, "with_tax": 1.2 * x} for x, noise in draws]

    warnings = leaks(chosen_features(records, settings()), measured(records))

    assert [each.split()[0] for each in warnings] == ["with_tax"]
