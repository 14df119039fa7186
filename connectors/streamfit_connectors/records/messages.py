"""What all formats do with messages before their own decoding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import bytes_of, flags, nulls, pick, plain
from .contract import Cause, Column, Decoded
from .formats import FormatOptions
from .framing import is_framed_json, without_frames, wrong_content
from .rejects import Faults, merge, too_large
from .text import codec_name, codec_of, to_utf8

_RUN_BYTES = 8 << 20
_SAMPLE_BYTES = 2 << 20
_TEXT_FORMATS = ("csv", "json")


def screen(values: pa.Array, options: FormatOptions) -> tuple[Faults, np.ndarray]:
    """Set aside tombstones and messages that are empty or too large. Also gives each one's size."""
    faults = Faults(np.arange(len(values)), lambda row: values[row].as_py() or "")
    sizes = pc.binary_length(values).fill_null(0).to_numpy()
    faults.add(np.flatnonzero(nulls(values)), Cause.TOMBSTONE, "the message has no value")
    faults.add(np.flatnonzero(sizes == 0), Cause.EMPTY, "the message is empty")
    limit = options.max_record_bytes
    faults.add(np.flatnonzero(sizes > limit), Cause.TOO_LARGE, too_large(limit))
    if options.format in _TEXT_FORMATS and codec_name(options.encoding) == "utf-8":
        _refuse_framed(values, options, faults)
    return faults, sizes


def _refuse_framed(values: pa.Array, options: FormatOptions, faults: Faults) -> None:
    """Set aside the framed messages of another format, which could otherwise pass for text."""
    magic = {"\0", "\1"} - {options.delimiter}  # Hive's delimiter is the second of them.
    suspects = np.any([flags(pc.starts_with(values, each)) for each in magic], axis=0) & ~faults.bad
    if options.format == "json" and suspects.any():
        suspects &= ~is_framed_json(values)
    for row in np.flatnonzero(suspects):
        message = values[row].as_py()
        is_marked = codec_of(message, None) == "utf-32"  # the big-endian mark starts with zeros too
        if not is_marked and (reason := wrong_content(message, options.format.upper())):
            faults.add(np.array([row]), Cause.WRONG_FORMAT, reason)


def _first_bytes(values: pa.Array) -> np.ndarray:
    """Of each value; arbitrary for an empty one."""
    data, starts = bytes_of(values)
    return data.take(starts[:-1], mode="clip") if len(data) else np.zeros(len(values), np.uint8)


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
    rows = rows[np.cumsum(sizes[rows]) - sizes[rows] < _SAMPLE_BYTES]
    sample: list[bytes] = _as_bytes(values.take(rows), options).to_pylist()
    return sample


def _as_bytes(values: pa.Array, options: FormatOptions) -> pa.Array:
    """Messages as their decoder takes them: text is UTF-8, and JSON has no frame."""
    values = plain(values).view(pa.binary())
    if options.format not in _TEXT_FORMATS:
        return values
    codec = codec_name(options.encoding)
    # Text in a wider encoding can start with a zero of its own.
    if options.format == "json" and "{".encode(codec) == b"{" and (_first_bytes(values) <= 1).any():
        values = without_frames(values)
    first = _first_bytes(values)
    # UTF-8 that starts with a printable ASCII character is ready as it is.
    pending = (first < ord(" ")) | (first > ord("~")) | (codec != "utf-8")
    if not pending.any():
        return values
    texts = pa.array(
        [to_utf8(message, options.encoding) for message in values.filter(pending).to_pylist()], pa.binary()
    )
    return pc.replace_with_mask(values, pa.array(pending), texts)
