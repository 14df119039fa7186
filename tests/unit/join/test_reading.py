import datetime as dt
import io

import pyarrow as pa
import pytest

from streamfit.join.columns import ModelColumns, stored_name
from streamfit.join.reading import Fields, LabelReading, milliseconds
from streamfit.protocol.errors import InputError
from streamfit_connectors.records.conform import conform
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests.unit.join.support import sources_of

MOMENT = 1_767_225_600_250
WRITTEN = ["2026-01-01T00:00:00.250Z", "2026-01-01 01:00:00.25+01:00", "2026-01-01 00:00:00.250"]
WRITTEN += [MOMENT / 1000, MOMENT, MOMENT * 1000, MOMENT * 10**6]


def reading(fields, **keys):
    columns = [Column(name, dtype) for name, dtype in ({"key": "int64", "time": "string"} | fields).items()]
    return LabelReading.of(sources_of(window=1, **keys)[0], Fields(columns, lambda _: None, "labels", "labels"), ())


def time_column(**keys):
    return reading({}, default=0, **keys).time


@pytest.mark.parametrize("value", [*WRITTEN, dt.datetime(2026, 1, 1, 0, 0, 0, 250_000, dt.UTC)])
def test_a_time_may_be_text_a_count_in_any_unit_or_a_timestamp(value):
    run = conform(pa.record_batch({"time": [value]}), [time_column()])

    assert milliseconds(run.rows.column(0)).tolist() == [MOMENT]


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_one_file_may_mix_them_and_its_key_and_time_may_be_features_too(kind):
    lines = [
        f'{{"key": 17.0, "time": {each!r}}}'.replace("'", '"') if kind == "json" else f"17.0,{each}" for each in WRITTEN
    ]
    data = "\n".join(["key,time"] * (kind == "csv") + lines).encode()
    columns = [Column("key", "float32"), Column("time", "string", form="id"), *reading({}, default=0).columns]

    runs = list(make_format(FormatOptions(format=kind)).read_file(io.BytesIO(data), "a", columns, (0, len(data))))

    assert [each for run in runs for each in milliseconds(run.rows.column(3))] == [MOMENT] * len(WRITTEN)
    assert {(run.rows.column(0)[0].as_py(), run.rows.column(2)[0].as_py()) for run in runs} == {(17, "17")}


@pytest.mark.parametrize(
    ("value", "keys", "found"),
    [
        (20260101, {}, "is ambiguous: as seconds, milliseconds or finer units"),
        ("202601011200", {}, "Set `time_unit`"),
        ("01/02/2026", {}, "(if the year is last, set `day_first`)"),
        (MOMENT, {"time_unit": "s"}, "is outside the years 1 to 9999, as its `time_unit` is s"),
        (None, {}, "time is missing"),
        (1500, {"time_unit": "ms"}, 1500),
        ("01/02/1970", {"day_first": True}, 31 * 86_400_000),
    ],
)
def test_an_ambiguous_time_is_rejected_with_the_setting_that_settles_it(value, keys, found):
    run = conform(pa.record_batch({"time": pa.array([value], None if value else pa.int64())}), [time_column(**keys)])

    if isinstance(found, str):
        assert found in run.rejects[0].reason
    else:
        assert milliseconds(run.rows.column(0)).tolist() == [found]


def test_a_label_is_a_column_of_its_record_or_else_its_presence():
    assert reading({"y": "bool"}, default=0).values == {"y": Column("y", "float64")}
    assert reading({"kind": "string"}, column="kind").types == {"y": "string"}
    assert reading({"y": "int64"}, default=0, value=1).values == reading({}, default=0).values == {}
    with pytest.raises(InputError, match=r"labels.column: the labels have no column 'y'.*With a `default`"):
        reading({})
    with pytest.raises(InputError, match=r"labels.key: the labels have no column 'keys'.*Did you mean `key`"):
        reading({"y": "bool"}, key="keys")


def test_waiting_events_are_converted_for_a_model_that_reads_them_otherwise():
    old = [Column("kind", "int64", classes=("a", "b")), Column("all", "float32", (2,), parts=("p", "q"))]
    old += [
        Column("code", "string", loose=True, lenient=True),
        Column("tags", "int64", (3,), classes=("x", "y"), ragged=True),
    ]
    records = {
        "kind": ["b", "a", "b"],
        "p": [1, 2, 3],
        "q": [4, 5, 6],
        "code": ["7", "A", "9"],
        "tags": [["y"], [], ["x", "y"]],
    }
    rows = conform(pa.record_batch(records), old).rows.rename_columns(list(map(stored_name, old)))
    new = [Column("kind", "int64", classes=("b", "a")), Column("q", "int32"), Column("code", "float32"), old[1]]
    new += [Column("tags", "string", (3,), ragged=True), Column("added", "float32", fill=-1)]

    found = ModelColumns(new, ()).events(rows.slice(1))

    assert found.rows.to_pylist() == [{"kind": 0, "q": 6, "code": 9, "all": [3, 6], "tags": ["x", "y"], "added": -1}]
    assert [each.reason for each in found.rejects] == ["code: 'A' is not a number"]
