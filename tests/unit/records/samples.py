"""The same records in every format."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from streamfit_connectors.records.contract import Column

from . import writers

COLUMNS = [Column("id", "int64"), Column("x", "float32", (3,)), Column("city", "string")]
SCHEMA = writers.avro_record(id=["null", "long"], x={"type": "array", "items": "float"}, city="string")


def records(count):
    return [{"id": n, "x": [n / 2, -1.0, 0.25], "city": f"Zürich {n % 7}"} for n in range(count)]


def csv_line(record):
    cells = ["" if record["id"] is None else record["id"], *record["x"], record["city"]]
    return ",".join(map(str, cells)).encode()


@dataclass(frozen=True)
class Sample:
    options: dict
    file: Callable
    message: Callable | None = None
    message_options: dict = field(default_factory=dict)


def _csv(rows):
    return b"".join(csv_line(row) + b"\n" for row in rows)


def _tfrecord(rows):
    return writers.tfrecord(map(writers.example, rows))


def _gzipped(write):
    return lambda rows: gzip.compress(write(rows), mtime=0)


def _avro(codec):
    return lambda rows: writers.avro_file(SCHEMA, rows, codec=codec, sync_interval=200)


_CSV = {"columns": ["id", "x[3]", "city"]}
FILES = {
    "csv": Sample(_CSV, _csv, csv_line),
    "csv.gz": Sample(_CSV, _gzipped(_csv)),
    "json": Sample({"format": "json"}, writers.json_lines, lambda row: json.dumps(row).encode()),
    "json.gz": Sample({"format": "json"}, _gzipped(writers.json_lines)),
    "parquet": Sample({"format": "parquet"}, lambda rows: writers.parquet(rows, row_group_size=16)),
    "avro": Sample(
        {"format": "avro"},
        _avro("null"),
        lambda row: writers.avro_message(SCHEMA, row),
        {"avro_schema": json.dumps(SCHEMA)},
    ),
    "avro.deflate": Sample({"format": "avro"}, _avro("deflate")),
    "tfrecord": Sample({"format": "tfrecord"}, _tfrecord, writers.example),
    "tfrecord.gz": Sample({"format": "tfrecord"}, _gzipped(_tfrecord)),
}
MESSAGES = {name: sample for name, sample in FILES.items() if sample.message}
