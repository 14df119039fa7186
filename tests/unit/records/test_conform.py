import numpy as np
import pyarrow as pa
import pytest

from streamfit_connectors.records.conform import conform, conform_objects
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column

from .reading import Result, read
from .writers import json_lines


def from_arrow(records, columns):
    return Result().add(conform(pa.RecordBatch.from_pylist(records), columns), columns)


def from_objects(records, columns):
    return Result().add(conform_objects(records, columns), columns)


def from_json(records, columns):
    return read(json_lines(records), columns, format="json")


def from_csv(records, columns):
    rows = [records[0], *(["" if value is None else value for value in row.values()] for row in records)]
    return read("".join(",".join(f'"{cell}"' for cell in row) + ",z\n" for row in rows), columns)


@pytest.fixture(params=[from_arrow, from_objects, from_json, from_csv])
def convert(request):
    return lambda values, *args, **settings: request.param(
        [{"a": value} for value in values], [Column("a", *args, **settings)]
    )


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        ("float32", [float("nan"), float("inf"), -1e39]),
        ("float16", [70000]),
        ("uint8", [256, -1]),
        ("int32", [2**31, 1.5, float("nan")]),
        ("int64", [2.0**63]),
        ("bool", [2, 0.5]),
    ],
)
def test_a_value_that_does_not_fit_is_never_wrapped_or_truncated(convert, dtype, bad):
    result = convert([*bad, 1], dtype)
    assert (result.column("a"), result.causes) == ([1], {"bad_value": len(bad)})


def test_text_is_not_turned_into_zero(convert):
    result = convert(["abc", "0x10", "1_0", "2"], "float32")
    assert (result.column("a"), result.causes) == ([2], {"bad_value": 3})


def test_a_missing_value_is_rejected_unless_it_is_filled_or_loose(convert):
    assert convert([None, 2], "float32").causes == {"missing_value": 1}
    assert convert([None, 2], "float32", fill=0.5).column("a") == [0.5, 2]
    assert convert([None, "x"], "string", fill="?").column("a") == ["?", "x"]
    assert convert([None, 2], "int64", loose=True).column("a") == [None, 2]


def test_a_fill_that_does_not_fit_is_named(convert):
    assert "its fill -1 does not fit" in convert([None, 2], "uint8", fill=-1).reason


def test_labels_may_be_class_names(convert):
    result = convert(["dog", "Cat", "fox"], "int32", classes=("cat", "dog"))
    assert result.column("a") == [1, 0]
    assert result.reason == "a: 'fox' is not one of the classes cat, dog"


def test_labels_may_be_booleans(convert):
    assert convert([True, False], "float32").column("a") == [1, 0]


def test_class_numbers_keep_to_their_bounds(convert):
    assert convert([0, 9, 10, -1, 2.5], "float32", bounds=(0, 9)).column("a") == [0, 9]


def test_whole_numbers_may_feed_a_text_input(convert):
    assert convert([2**62 + 1], "string").column("a") == [str(2**62 + 1)]


def test_vectors_of_the_wrong_length_are_rejected(convert):
    result = convert([[1, 2], [3], [4, 5, 6], [7, 8]], "float32", (2,))
    assert (result.column("a"), result.causes) == ([[1, 2], [7, 8]], {"wrong_length": 2})


@pytest.mark.parametrize("source", [from_arrow, from_objects, from_json, from_csv])
def test_parts_are_joined_in_their_order(source):
    records = [{"a": 1, "b": 2.5}, {"a": None, "b": 3.0}]
    result = source(records, [Column("x", "float32", (2,), parts=("b", "a"))])
    assert (result.rows, result.reason) == ([{"x": [2.5, 1]}], "a is missing")


@pytest.mark.parametrize("source", [from_arrow, from_objects, from_json])
def test_a_transposed_or_ragged_matrix_is_rejected(source):
    matrices = [[[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]], [[1, 2], [3, 4, 5, 6]]]
    result = source([{"a": each} for each in matrices], [Column("a", "float32", (2, 3))])
    assert (result.column("a"), result.causes) == ([[1, 2, 3, 4, 5, 6]], {"wrong_length": 2})


def test_spark_ml_vectors_are_made_dense():
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [9.0]},
        {"type": 0, "size": 3, "indices": [3], "values": [9.0]},
    ]
    result = from_arrow([{"a": each} for each in vectors], [Column("a", "float32", (3,))])
    assert (result.column("a"), result.causes) == ([[1, 2, 3], [0, 0, 9]], {"bad_value": 1})


def test_python_records_may_hold_numpy_values():
    records = [{"a": np.arange(2), "b": np.float32(0.5)}, "no record"]
    result = from_objects(records, [Column("a", "float32", (2,)), Column("b", "float32")])
    assert (result.rows, result.causes) == ([{"a": [0, 1], "b": 0.5}], {"malformed": 1})


def test_an_exact_name_wins_and_two_near_ones_match_nothing():
    assert find_column("unit_price", ["Unit Price"]) == "Unit Price"
    assert find_column("id", ["ID", "id"]) == "id"
    assert find_column("id", ["ID", "Id"]) is None
