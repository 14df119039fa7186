"""What all formats do with messages before their own decoding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import nulls, pick, plain
from .contract import Cause, Column, Decoded
from .formats import FormatOptions
from .lines import is_utf8, to_utf8
from .rejects import Faults, merge, too_large

_RUN_BYTES = 2 << 20


def screen(values: pa.Array, options: FormatOptions) -> tuple[Faults, np.ndarray]:
    """Set aside tombstones and messages that are empty or too large. Also gives each one's size."""
    faults = Faults(np.arange(len(values)), lambda row: values[row].as_py() or "")
    sizes = pc.binary_length(values).fill_null(0).to_numpy()
    faults.add(np.flatnonzero(nulls(values)), Cause.TOMBSTONE, "the message has no value")
    faults.add(np.flatnonzero(sizes == 0), Cause.EMPTY, "the message is empty")
    limit = options.max_record_bytes
    faults.add(np.flatnonzero(sizes > limit), Cause.TOO_LARGE, too_large(limit))
    return faults, sizes


def read_messages(
    values: pa.Array,
    columns: Sequence[Column],
    options: FormatOptions,
    decode: Callable[[pa.Array, np.ndarray], Decoded],
) -> Decoded:
    """Give runs of usable messages and their positions to `decode`, and join the results."""
    faults, sizes = screen(values, options)
    rows = faults.good()
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes[rows]) // _RUN_BYTES)) + 1
    runs = [decode(_as_bytes(pick(values, run), options), run) for run in np.split(rows, cuts) if len(run)]
    return merge(runs, columns, len(values), faults.rejects())


def sample_messages(values: pa.Array, options: FormatOptions, count: int) -> list[bytes]:
    faults, sizes = screen(values, options)
    rows = faults.good()[:count]
    rows = rows[np.cumsum(sizes[rows]) - sizes[rows] < _RUN_BYTES]
    sample: list[bytes] = _as_bytes(values.take(rows), options).to_pylist()
    return sample


def _as_bytes(values: pa.Array, options: FormatOptions) -> pa.Array:
    values = plain(values).view(pa.binary())
    if options.encoding is None or is_utf8(options.encoding):
        return values
    return pa.array([to_utf8(value, options.encoding) for value in values.to_pylist()], pa.binary())
