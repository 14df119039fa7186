"""Writes records in each format, without the code under test."""

import io
import json
import struct

import fastavro
import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def json_lines(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def parquet(records, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records) if isinstance(records, list) else records, file, **options)
    return file.getvalue()


def avro_record(title="Event", /, **fields):
    return {"type": "record", "name": title, "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def avro_file(schema, records, **options):
    file = io.BytesIO()
    fastavro.writer(file, schema, records, sync_marker=b"0123456789abcdef", **options)
    return file.getvalue()


def avro_message(schema, record):
    file = io.BytesIO()
    fastavro.schemaless_writer(file, schema, record)
    return file.getvalue()


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def _field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def _feature(value):
    values = value if isinstance(value, list) else [] if value is None else [value]
    if not values:
        return b""
    if isinstance(values[0], str | bytes):
        return _field(1, b"".join(_field(1, v.encode() if isinstance(v, str) else v) for v in values))
    if isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(3, _field(1, b"".join(map(varint, values))))


def example(record):
    entries = (_field(1, name.encode()) + _field(2, _feature(value)) for name, value in record.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def _with_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(payloads):
    return b"".join(_with_checksum(struct.pack("<Q", len(each))) + _with_checksum(each) for each in payloads)


def picture(pixels, kind="PNG", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels, np.uint8))
    image.save(file, kind, **options)
    return file.getvalue()
