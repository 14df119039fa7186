"""Any bytes give rows or rejects. `reading` checks each result against the contract."""

import csv
import io
import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest

from streamfit_connectors.records.conform import conform_objects
from streamfit_connectors.records.contract import Column

from . import writers
from .reading import Result, decoder, read, receive
from .samples import COLUMNS, FILES, MESSAGES, Sample, records

ROUNDS = int(os.environ.get("RECORDS_FUZZ_ROUNDS", "20"))
SNIPPETS = [
    *(bytes([each]) for each in b'\n\r",;|\t {}[]\\\0\xff-.e'),
    *b'null NaN true 1e999 99999999999999999999 \\ud800 "" \xef\xbb\xbf \xff\xfe \x1f\x8b'.split(),
    b"\xff" * 9 + b"\x01",
]
VALUES = [None, True, 0, 1, -7, 300, 2**53 + 1, 2**63, 1.0, 0.5, 1e39, "", "a", "7", "1.5", "NA", "é"]
VALUES += [[], [1, 2], [0.5, None], ["1", 2], [[1], [2]], [1, 2, 3], {}, {"b": 1}, {"b": "x"}]
WANTED = [
    Column("a", "float32"),
    Column("a", "int64"),
    Column("a", "uint8", fill=9),
    Column("a", "bool"),
    Column("a", "string"),
    Column("a", "int32", classes=("a", "7", "true")),
    Column("a", "float32", (2,)),
    Column("a", "string", (2,)),
    Column("a.b", "int32"),
    Column("a", "float64", loose=True),
    Column("a", "float64", (2,), loose=True),
]


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 4, 40])
        data[at : at + size] = rng.choice(
            [b"", rng.randbytes(size), rng.randbytes(1), rng.choice(SNIPPETS), data[at // 2 :][:30]]
        )
    return bytes(rng.choices([data, data[: rng.randrange(len(data) + 1)], rng.randbytes(60)], [10, 1, 1])[0])


def _with_header(rows):
    return b"id,x,city\n" + "".join(f'{r["id"]},"{r["x"]}","{r["city"]}\nZH"\n' for r in rows).encode()


SOURCES = FILES | {"csv with a header": Sample({}, _with_header)}


@pytest.mark.parametrize("name", SOURCES)
def test_a_damaged_file_gives_the_same_rows_however_it_is_split(name):
    sample = SOURCES[name]
    clean = sample.file(records(24))
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        data = damage(clean, rng)
        whole = read(data, COLUMNS, **sample.options)
        assert whole.rows or whole.rejects or len(data) < len(clean) / 2, seed
        cuts = sorted(rng.sample(range(1, len(data)), 2)) if len(data) > 2 else []
        split = read(data, COLUMNS, cuts, **sample.options)
        assert (split.rows, split.positions, split.causes) == (whole.rows, whole.positions, whole.causes), seed
        columns = decoder(**sample.options).infer_file(io.BytesIO(data), "a")
        for run in decoder(**sample.options).read_file(io.BytesIO(data), "a", columns, (0, len(data))):
            run.rows.validate(full=True)


@pytest.mark.parametrize("name", MESSAGES)
def test_damaged_messages_never_touch_their_neighbours(name):
    sample, rows = MESSAGES[name], records(40)
    options, clean = sample.options | sample.message_options, [sample.message(row) for row in rows]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        messages = [damage(each, rng) if n % 2 else each for n, each in enumerate(clean)]
        result = receive(messages, COLUMNS, **options)
        found = dict(zip(result.positions, result.rows, strict=True))
        assert [found.get(n) for n in range(0, 40, 2)] == rows[::2], seed
        receive(messages, decoder(**options).infer_values(pa.array(messages)), **options)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_damaged_picture_gives_one_row_or_one_reject(kind):
    clean = writers.picture(np.arange(192).reshape(8, 8, 3), kind)
    for seed in range(3 * ROUNDS):
        data = damage(clean, random.Random(seed))
        result = read(data, [Column("image", "float32", (4, 4, 3))], format="image", max_image_pixels=10**5)
        assert len(result.rows) + len(result.rejects) == 1, seed


@pytest.mark.parametrize("column", WANTED, ids=range(len(WANTED)))
def test_a_json_value_is_judged_alike_whatever_its_neighbours(column):
    alone = [Result().add(conform_objects([{"a": value}], [column]), [column]).rows for value in VALUES]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        picks = rng.choices(rng.sample(range(len(VALUES)), rng.choice([1, 2, 5])), k=8)
        result = receive([json.dumps({"a": VALUES[n]}).encode() for n in picks], [column], format="json")
        assert result.rows == [row for n in picks for row in alone[n]], [VALUES[n] for n in picks]


def test_csv_reads_what_the_standard_library_writes():
    columns = [Column("id", "int32"), Column("a", "string"), Column("b", "string")]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [[n, *(f"<{''.join(rng.choices(chr(34) + 'é,; ', k=4))}>" for _ in "ab")] for n in range(20)]
        rows[rng.randrange(20)][1] = "two\nlines"
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, csv.QUOTE_ALL]))
        writer.writerows([["id", "a", "b"], *rows])
        result = read(text.getvalue(), columns, sorted(rng.sample(range(1, 250), 3)))
        assert [list(row.values()) for row in result.rows] == rows, seed


def test_wide_rows_of_digits_are_read_as_python_reads_them():
    columns = [Column("label", "int32"), Column("pixels", "float32", (40,))]
    odd = ["1000", "-3", "2.5", " 7", '"8"', "007", "1e2", "999", "256", "300"]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [[str(rng.randrange(256)) for _ in range(41)] for _ in range(20)]
        for _ in range(4):
            rng.choice(rows)[rng.randrange(1, 41)] = rng.choice(odd)
        text = "".join(",".join(row) + "\n" for row in rows).encode()
        runs = decoder(columns=["label", "pixels[40]"]).read_file(io.BytesIO(text), "a", columns, (0, 10**6))
        found = [[row["label"], *row["pixels"]] for run in runs for row in run.rows.to_pylist()]
        assert found == [[float(cell.strip('"')) for cell in row] for row in rows], seed


CELLS = [*SNIPPETS, *b"7 -0 +1.5 1. .5 0x1F 1_000 1,234 007 256 1e39 inf NA a\xc3\xa9 9007199254740993".split()]
CELLS += [b"", b" 7 ", b"\t7", b"\x0b7", b'"7"', b"a\0bcdefgh", b"a\rb"]
SCALARS = [
    *(column for column in WANTED if column.name == "a"),
    Column("a", "float32", (1,), fill=0.5, fill_non_finite=True),
    Column("a", "float32", (1,), interval=(0, 100)),
    Column("a", "int32", bounds=(0, 9)),
    Column("a", "int64", loose=True),
    Column("both", "float32", (2,), parts=("c", "a")),
]


@pytest.mark.parametrize("column", SCALARS, ids=range(len(SCALARS)))
def test_arrow_reads_csv_exactly_as_the_general_path_does(column, monkeypatch):
    columns = [column, Column("b", "string", (1,)), Column("c", "float32")]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [[b"%d" % rng.randrange(10) for _ in "abcd"] for _ in range(12)]
        for _ in range(rng.choice([0, 1, 1, 3])):
            rng.choice(rows)[rng.choice([0, 0, 0, 1, 2, 3])] = rng.choice(CELLS)
        mark = rng.choice([b",", b",", b";", b"\t"])
        data = b"".join(mark.join(row) + b"\n" for row in [[b"a", b"b", b"c", b"d"], *rows])
        results = []
        for fewest in (1, 1000):
            monkeypatch.setattr("streamfit_connectors.records.csv.rows._FEWEST", fewest)
            results.append(read(data, columns))
        assert repr(results[0]) == repr(results[1]), data
