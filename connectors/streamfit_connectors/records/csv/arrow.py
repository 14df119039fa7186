"""The fast path for CSV: Arrow's reader, used only where it cuts records as `Fields` would."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ..arrays import bytes_of, lengths_of
from ..text import ZERO_WIDTH
from .layout import Layout

_BLOCK_BYTES = 1 << 19  # Arrow walks a block once for each column, so it should stay in the processor's cache.


def plain_records(records: pa.Array) -> np.ndarray:
    """Which records hold no quote, carriage return or zero byte, and do not begin as a byte-order mark does."""
    data, starts = bytes_of(records)
    plain = (data[starts[:-1]] != ZERO_WIDTH[0]) & (lengths_of(records) <= _BLOCK_BYTES)
    for mark in filter(data.tobytes().__contains__, b'"\r\0'):
        plain &= ~np.logical_or.reduceat(data == mark, starts[:-1])
    return plain


def read_places(records: pa.Array, layout: Layout, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array] | None:
    """The fields at some places of plain records. None if a record has another width, or a field another type."""
    reading = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, column_names=list(map(str, range(layout.width)))
    )
    converting = pyarrow.csv.ConvertOptions(
        include_columns=list(map(str, types)),
        column_types={str(place): kind for place, kind in types.items()},
        null_values=[""],
        check_utf8=False,
    )
    parsing = pyarrow.csv.ParseOptions(delimiter=layout.delimiters.decode(), quote_char=False, ignore_empty_lines=False)
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(pa.py_buffer(bytes_of(records)[0])), reading, parsing, converting)
    except pa.ArrowInvalid:
        return None
    (batch,) = table.combine_chunks().to_batches()
    return dict(zip(types, batch.columns, strict=True))
