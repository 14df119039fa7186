"""The fast path for wide rows of short whole numbers, such as pixels.

A CSV parser pays for each field. This computes, for every byte at once, the number that would end there,
and keeps those that stand before a separator: about four times as fast as Arrow's split and cast.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ..arrays import bytes_of
from .fields import separators

MAX_DIGITS = 3
_BLOCK_BYTES = 1 << 19  # The temporaries of one block stay in the processor's cache.
_PAD = MAX_DIGITS + 1


@dataclass(frozen=True)
class Digits:
    """What the fast path read from a run of records."""

    rows: np.ndarray
    """The records that could be read. The others need the general path."""
    numbers: np.ndarray
    """One row of fields for each; only the places that were asked for as numbers mean anything."""
    texts: dict[int, list[bytes]]
    """The fields at the places that were asked for as text."""


def read_digits(records: pa.Array, delimiters: bytes, numeric: np.ndarray, text_places: list[int]) -> Digits:
    """Read the unquoted records that have a short whole number wherever the mask `numeric` says."""
    data, starts = bytes_of(records)
    cuts = np.unique(np.searchsorted(starts[:-1], np.arange(0, len(data) + _BLOCK_BYTES, _BLOCK_BYTES)))
    rows, numbers = [], []
    texts: dict[int, list[bytes]] = {place: [] for place in text_places}
    for first, last in pairwise(cuts):
        block = data[starts[first] : starts[last]]
        good, values, ends, firsts = _read_block(block, starts[first : last + 1] - starts[first], delimiters, numeric)
        rows.append(first + good)
        numbers.append(values if values.itemsize == 1 or values.max(initial=0) > 255 else values.astype(np.uint8))
        raw = block.tobytes() if texts else b""
        for place, found in texts.items():
            index = firsts + place
            begins = np.where(index > 0, ends[index - 1] + 1, 0)
            found.extend(raw[a:b] for a, b in zip(begins.tolist(), ends[index].tolist(), strict=True))
    return Digits(np.concatenate(rows), np.concatenate(numbers), texts)


def _read_block(
    data: np.ndarray, starts: np.ndarray, delimiters: bytes, numeric: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The good rows, their numbers, where all fields end, and the index of each good row's first field."""
    width = len(numeric)
    is_end = separators(data, delimiters)
    (ends,) = is_end.nonzero()
    firsts = ends.searchsorted(starts)
    counts = firsts[1:] - firsts[:-1]
    good = counts == width

    digits = np.empty(_PAD + len(data), np.uint8)
    digits[:_PAD] = 255
    np.subtract(data, ord("0"), out=digits[_PAD:])
    is_digit = digits < 10
    digits *= is_digit.view(np.uint8)
    # Element i of what follows describes the bytes just before byte i.
    hundreds = digits[1:-3] * is_digit[2:-2].view(np.uint8)
    rest = digits[2:-2] * np.uint8(10)
    rest += digits[3:-1]

    two = is_digit[:-2] & is_digit[1:-1]
    fine = is_end & is_digit[3:-1]
    fine |= is_digit[_PAD:]
    np.greater(fine, two[:-2] & two[2:], out=fine)
    if not fine.all():  # There is a letter, an empty field or a fourth digit.
        spots = np.flatnonzero(~fine)
        owners = np.searchsorted(starts, spots, side="right") - 1
        places = np.minimum(np.searchsorted(ends, spots) - firsts[owners], width - 1)
        good[owners[numeric[places] | (data[spots] == ord('"'))]] = False

    kept = ends if good.all() else ends[np.repeat(good, counts)]
    over = (rest > 55).view(np.uint8)
    over += hundreds
    over *= is_end.view(np.uint8)
    values = hundreds * (np.uint8(100) if over.max() < 3 else np.uint16(100))  # Bytes hold up to 255.
    values += rest
    return good.nonzero()[0], values.take(kept, mode="clip").reshape(-1, width), ends, firsts[:-1][good]
