"""Records that are parsed one at a time, gathered into runs for the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .conform import conform_objects
from .contract import Column, Decoded, Reject
from .formats import FormatOptions
from .infer import SAMPLE_RECORDS
from .messages import read_messages, sample_messages
from .rejects import BadInput, Faults, merge

RUN_BYTES = 1 << 20
RUN_RECORDS = 4096
_RUN_ELEMENTS = 8 << 20

Record = Mapping[str, Any]


@dataclass(slots=True)
class Parsed:
    """A record, or why `count` records are lost."""

    record: Record | BadInput
    size: int = 0
    count: int = 1


def gather(items: Iterator[Parsed], columns: Sequence[Column], options: FormatOptions) -> Iterator[Decoded]:
    """Check a file's records. If the file fails, those before the fault are still given."""
    # A small picture can become a large row, so the output bounds a run too.
    most = min(RUN_RECORDS, _RUN_ELEMENTS // max(sum(column.size for column in columns), 1))
    run: list[Parsed] = []
    position = size = 0
    fault = None
    try:
        for item in items:
            run.append(item)
            size += item.size
            if len(run) >= most or size >= RUN_BYTES:
                yield (decoded := _check(run, position, columns, options))
                run, position, size = [], position + decoded.consumed, 0
    except BadInput as error:
        fault = error
    if run:
        yield _check(run, position, columns, options)
    if fault:
        raise fault


def _check(run: list[Parsed], start: int, columns: Sequence[Column], options: FormatOptions) -> Decoded:
    records, positions, rejects = [], [], []
    position = start
    for item in run:
        if isinstance(item.record, BadInput):
            rejects.append(Reject(position, item.record.cause, item.record.reason, count=item.count))
        else:
            records.append(item.record)
            positions.append(position)
        position += item.count
    rows = conform_objects(
        records, columns, positions=np.array(positions, np.int64), max_pixels=options.max_image_pixels
    )
    return merge([rows], columns, position - start, rejects)


def sample(items: Iterator[Parsed]) -> list[Record]:
    """The first readable records of a file."""
    records: list[Record] = []
    size = 0
    with suppress(BadInput):
        for item in items:
            if isinstance(item.record, Mapping):
                records.append(item.record)
                size += item.size
            if len(records) == SAMPLE_RECORDS or size >= RUN_BYTES:
                break
    return records


def parse_messages(
    values: pa.Array, columns: Sequence[Column], options: FormatOptions, parse: Callable[[bytes], Record]
) -> Decoded:
    """Check messages, of which `parse` reads one or raises `BadInput`."""

    def decode(messages: pa.Array, positions: np.ndarray) -> Decoded:
        faults = Faults(positions, lambda row: messages[row].as_py())
        records = []
        for row, message in enumerate(messages.to_pylist()):
            try:
                records.append(parse(message))
            except BadInput as error:
                faults.add_one(row, error)
        rows = conform_objects(
            records, columns, positions=positions[faults.good()], max_pixels=options.max_image_pixels
        )
        return merge([rows], columns, len(messages), faults.rejects())

    return read_messages(values, columns, options, decode)


def parse_sample(values: pa.Array, options: FormatOptions, parse: Callable[[bytes], Record]) -> list[Record]:
    """The first readable messages."""
    records = []
    for message in sample_messages(values, options, SAMPLE_RECORDS):
        with suppress(BadInput):
            records.append(parse(message))
    return [record for record in records if isinstance(record, Mapping)]
