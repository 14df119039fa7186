"""Quoted fields, including those that hold line breaks."""

from __future__ import annotations

import re
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import bytes_of, flags, lengths_of
from ..lines import Run, split_lines

LONGEST_MULTILINE = 1 << 16
# Enough to see the record that a run's first line may belong to, and any rival claim on its first line.
CONTEXT = 4 * LONGEST_MULTILINE


@cache
def _field(delimiters: bytes) -> re.Pattern[bytes]:
    marks = re.escape(delimiters)
    pad = b"" if b" " in delimiters else b" *"
    quoted = rb'%s"((?:[^"]|"")*+)"%s' % (pad, pad)
    return re.compile(rb'(?:%s|(?!%s")([^%s]*+))(?:([%s])|\Z)' % (quoted, pad, marks, marks))


def split_record(record: bytes, delimiters: bytes) -> list[bytes] | None:
    """The fields of one record, or None if a quote is left open. A quote inside a bare field is a letter."""
    if b'"' not in record:
        for other in delimiters[1:]:
            record = record.replace(bytes([other]), delimiters[:1])
        return record.split(delimiters[:1])
    fields, position, pattern = [], 0, _field(delimiters)
    while match := pattern.match(record, position):
        fields.append(match[2].strip() if match[1] is None else match[1].replace(b'""', b'"'))
        if match[3] is None:
            return fields
        position = match.end()
    return None


def count_fields(record: bytes, delimiters: bytes) -> int:
    if b'"' not in record:
        return 1 + sum(record.count(mark) for mark in delimiters)
    return len(split_record(record, delimiters) or ())


def regularise(records: pa.Array, delimiters: bytes) -> tuple[pa.Array, np.ndarray]:
    """Rewrite records so that counting quotes tells what is inside them. Also gives those beyond repair."""
    marks = "".join(f"\\x{mark:02x}" for mark in delimiters)
    field = f'(?:"(?:[^"]|"")*"|[^"\\n{marks}]*)'
    odd = ~flags(pc.match_substring_regex(records, f"^{field}(?:[{marks}]{field})*\\n$"))
    broken = np.zeros(len(records), bool)
    if not odd.any():
        return records, broken
    rewritten = []
    for row, record in zip(np.flatnonzero(odd), records.filter(odd).to_pylist(), strict=True):
        fields = split_record(record[:-1], delimiters)
        broken[row] = fields is None
        quoted = (b'"%s"' % each.replace(b'"', b'""') for each in fields or ())
        rewritten.append(delimiters[:1].join(quoted) + b"\n")
    return pc.replace_with_mask(records, pa.array(odd), pa.array(rewritten, pa.binary())), broken


def join_lines(run: Run, lines: pa.Array, delimiters: bytes, width: int) -> tuple[pa.Array, np.ndarray]:
    """Put each record of several lines in the place of its first. Also gives the lines that continue one.

    Lines are joined only if they make a record of the right width and those between are no records
    themselves. That contains a stray quote, and needs only nearby lines, so every span decides alike.
    """
    continued = np.zeros(len(lines), bool)
    if b'"' not in run.data and (b'"' not in run.before or b'"' not in run.after):
        return lines, continued
    text = (run.before + run.data + run.after).replace(b"\r\n", b"\n")
    data, starts = bytes_of(split_lines(text))
    quotes = np.searchsorted(np.flatnonzero(data == ord('"')), starts)
    odd = np.flatnonzero(np.diff(quotes) % 2).tolist()
    first = run.before.count(b"\n")

    def is_record(opening: int, closing: int) -> bool:
        if starts[closing + 1] - starts[opening] > LONGEST_MULTILINE:
            return False
        record = text[starts[opening] : starts[closing + 1] - 1]
        top, *inner, _ = record.split(b"\n")
        if count_fields(top, delimiters) or count_fields(record, delimiters) != width:
            return False
        return width == 1 or all(count_fields(line, delimiters) != width for line in inner)

    joined, opens, taken = [], np.zeros(len(lines), bool), -1
    for opening, closing in pairwise(odd):
        if closing < first - 1 and starts[first] - starts[closing] > LONGEST_MULTILINE:
            continue
        if opening >= first + len(lines):
            break
        if opening != taken and is_record(opening, closing):
            taken = closing
            continued[max(opening + 1 - first, 0) : max(closing + 1 - first, 0)] = True
            if opening >= first:
                opens[opening - first] = True
                joined.append(text[starts[opening] : starts[closing + 1]])
    if joined:
        lines = pc.replace_with_mask(lines, pa.array(opens), pa.array(joined, pa.binary()))
    return lines, continued


def is_blank(records: pa.Array, delimiters: bytes) -> np.ndarray:
    """Which records hold nothing, as a spreadsheet's empty rows do."""
    filler = b' \t\r\n"\x1a' + delimiters
    data, starts = bytes_of(records)
    blank = np.isin(data[starts[:-1]], list(filler))
    if blank.any():
        blank[blank] = lengths_of(pc.ascii_trim(records.filter(blank).view(pa.string()), filler.decode())) == 0
    return blank
