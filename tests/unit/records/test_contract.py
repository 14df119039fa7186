"""What holds for every format."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from streamfit_connectors.records.contract import Column

from . import writers
from .reading import decoder, infer, read, receive
from .samples import COLUMNS, FILES, MESSAGES, records

PICTURE = writers.picture(np.arange(12).reshape(3, 4))
FORMATS = ["csv", "json", "parquet", "avro", "tfrecord", "image"]


@pytest.fixture(params=FILES)
def file(request):
    return FILES[request.param]


@pytest.fixture(params=MESSAGES)
def topic(request):
    sample = MESSAGES[request.param]
    return replace(sample, options=sample.options | sample.message_options)


def test_a_file_gives_its_records_in_order(file):
    result = read(file.file(records(50)), COLUMNS, **file.options)
    assert (result.rows, result.rejects) == (records(50), [])
    assert (result.positions, result.consumed) == (list(range(50)), 50)


@pytest.mark.parametrize("step", [37, 211, 1000])
def test_spans_that_tile_a_file_give_each_record_once(file, step):
    data = file.file(records(40))
    result = read(data, COLUMNS, range(step, len(data), step), **file.options)
    assert (result.rows, result.positions, result.rejects) == (records(40), list(range(40)), [])


@pytest.mark.parametrize("name", ["csv", "json", "avro"])
def test_a_cut_at_any_byte_loses_and_repeats_nothing(name):
    sample, rows = FILES[name], records(12 if name == "avro" else 2)
    data = sample.file(rows)
    for cut in range(data.find(b"0123456789abcdef") if name == "avro" else 1, len(data)):
        assert read(data, COLUMNS[:1], [cut], **sample.options).column("id") == list(range(len(rows)))


@pytest.mark.parametrize("name", ["csv", "json", "parquet", "avro", "avro.deflate"])
def test_a_splittable_file_is_shared_between_spans(name):
    data = FILES[name].file(records(200))
    runs = decoder(**FILES[name].options).read_file(io.BytesIO(data), "a", COLUMNS, (0, len(data) // 3))
    assert 20 < sum(run.rows.num_rows for run in runs) < 150


def test_bad_records_are_set_aside_by_position_and_the_rest_is_kept(file):
    rows = records(103)
    rows[5]["id"], rows[50]["x"], rows[102]["x"] = None, [1.0, 2.0], [1.0, float("nan"), 2.0]
    data = file.file(rows)
    result = read(data, COLUMNS, [len(data) // 3], **file.options)
    assert result.column("id") == result.positions == [n for n in range(103) if n not in (5, 50, 102)]
    assert result.reject_positions == [5, 50, 102]
    assert [reject.cause for reject in result.rejects] == ["missing_value", "wrong_length", "bad_value"]
    assert result.rejects[2].reason.replace("'", "") == "x[1]: nan is not finite"


def test_a_flood_of_bad_records_is_counted_exactly_with_few_examples(file):
    result = read(file.file(records(400)), [Column("city", "float32")], **file.options)
    assert result.causes == {"bad_value": 400}
    assert len(result.rejects) <= 101


def test_a_missing_value_takes_the_fill(file):
    rows = records(3)
    rows[1]["id"] = None
    columns = [Column("id", "int32", fill=-1), Column("absent", "float32", (2,), fill=0.5)]
    result = read(file.file(rows), columns, **file.options)
    assert result.rows == [{"id": n, "absent": [0.5, 0.5]} for n in (0, -1, 2)]


def test_a_file_without_the_label_names_what_is_wanted_and_found(file):
    result = read(file.file(records(4)), [Column("label", "int32")], **file.options)
    assert (result.rows, sum(result.causes.values())) == ([], 4)
    assert all(name in result.rejects[0].reason for name in ("label", "id", "city"))


def test_inferred_columns_read_the_file_back(file):
    data = file.file(records(20))
    found = infer(data, **file.options)
    assert (found["id"], found["city"], found["x"][1:]) == (("int64",), ("string",), (3,))
    columns = decoder(**file.options).infer_file(io.BytesIO(data), "a")
    assert read(data, columns, **file.options).rows == records(20)


def test_a_cut_off_file_gives_only_true_rows_and_says_so(file):
    data = file.file(records(300))
    result = read(data[:-25], COLUMNS, **file.options)
    assert result.rows == records(300)[: len(result.rows)]
    assert len(result.rejects) == 1


def test_a_failing_disk_is_not_taken_for_bad_data(file):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 0:
                raise OSError("the disk is gone")
            return super().read(min(size, 5000))

    data = file.file(records(2000))
    with pytest.raises(OSError, match="the disk is gone"):
        list(decoder(**file.options).read_file(Failing(data), "a", COLUMNS, (0, len(data))))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("span", [(0, 0), (0, 1)])
def test_an_empty_file_is_counted(kind, span):
    runs = decoder(format=kind).read_file(io.BytesIO(), "a", COLUMNS, span)
    assert [(each.cause, each.position) for run in runs for each in run.rejects] == [("empty", None)]
    assert infer(b"", format=kind) == {}


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_a_picture_among_other_files_is_rejected_once(kind):
    result = read(PICTURE, COLUMNS, [20, 40], format=kind)
    assert result.causes == {"unreadable_file": 1}
    assert "a PNG picture" in result.reason


@pytest.mark.parametrize(("actual", "kind"), [(a, b) for a in FORMATS[:-1] for b in FORMATS if a != b])
def test_a_file_of_another_format_names_the_setting(actual, kind):
    result = read(FILES[actual].file(records(30)), COLUMNS, format=kind)
    assert result.causes == {"wrong_format": 1}
    assert f'set `format = "{actual}"`' in result.reason


@pytest.mark.parametrize("kind", FORMATS)
def test_no_messages_give_no_rows(kind):
    assert receive([], COLUMNS, format=kind).rows == []
    assert decoder(format=kind).infer_values(pa.array([None, b""], pa.binary())) == []


def test_a_tombstone_and_an_empty_message_are_counted_by_reason(topic):
    first, last = map(topic.message, records(2))
    result = receive([first, None, b"", last], COLUMNS, **topic.options)
    assert (result.rows, result.positions) == (records(2), [0, 3])
    assert [(each.position, each.cause) for each in result.rejects] == [(1, "tombstone"), (2, "empty")]


def test_a_cut_off_message_costs_only_itself(topic):
    messages = [topic.message(row) for row in records(101)]
    messages[40] = messages[40][:9]
    result = receive(messages, COLUMNS, **topic.options)
    assert result.column("id") == [n for n in range(101) if n != 40]
    assert result.reject_positions == [40]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary()])
def test_messages_may_be_a_slice_of_either_binary_type(topic, kind):
    values = pa.array([topic.message(row) for row in records(9)], kind).slice(4, 3)
    reader = pickle.loads(pickle.dumps(decoder(**topic.options)))
    assert reader.read_values(values, COLUMNS).rows.to_pylist() == records(9)[4:7]
    assert {column.name for column in reader.infer_values(values)} == {"id", "x", "city"}


def test_a_record_over_the_limit_is_refused_and_its_neighbours_are_kept(topic):
    rows = records(3)
    rows[1]["city"] = "x" * 300_000
    options = topic.options | {"max_record_bytes": 1000}
    for result in (
        read(topic.file(rows), COLUMNS, **options),
        receive([topic.message(row) for row in rows], COLUMNS, **options),
    ):
        assert (result.positions, result.causes) == ([0, 2], {"too_large": 1})
        assert "max_record_bytes" in result.reason


@pytest.mark.parametrize("name", ["csv.gz", "json.gz", "parquet", "avro.deflate", "tfrecord.gz"])
def test_a_file_that_expands_past_the_limit_is_refused(name):
    sample = FILES[name]
    result = read(sample.file(records(100)), COLUMNS, max_decompressed_bytes=100, **sample.options)
    assert set(result.causes) == {"too_large"}
    assert "max_decompressed_bytes" in result.rejects[0].reason
