"""Finds rows by their keys, at a cost that follows the keys asked for and hardly the rows that are stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.join.parts import ORDER, SORTED, TIME, Part, numbers

NONE = -1
"""Stands for no match among the places of some."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def fingerprints(columns: Sequence[pa.Array]) -> np.ndarray:
    """Each row's key as 64 bits, from its columns' text. They are stored, so this may never change."""
    from pandas.util import hash_array

    keys = np.zeros(len(columns[0]), np.uint64)
    for texts in columns:
        if pc.any(pc.ends_with(texts, ".0")).as_py():  # one stream may have its whole numbers as floats
            texts = pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0$", r"\1")
        keys = keys * _MIXER + hash_array(texts.view(pa.binary()).to_numpy(zero_copy_only=False), categorize=False)
    return keys


def uniform(keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A number from 0 to 1 for each row, which depends on nothing else."""
    from pandas.util import hash_array

    return hash_array(keys + hash_array(times)) / 2.0**64


class Matches:
    """The rows of some parts that have any of these keys and lie in that span, by key and then by time.

    Its questions take a time for each of the keys, and answer with places in its arrays.
    """

    def __init__(self, parts: Sequence[Part], name: str, keys: np.ndarray, first: float, last: float) -> None:
        self._parts = [each for each in parts if each.first <= last and each.last >= first]
        self._asked: np.ndarray
        wanted, self._asked = np.unique(keys, return_inverse=True) if self._parts else (keys, np.zeros(len(keys), int))
        found = [np.empty((4, 0), np.int64)]
        for number, part in enumerate(self._parts):
            if SORTED + name in (rows := part.rows()).schema.names:
                places, asked = _equal_pairs(numbers(rows, SORTED + name), wanted)
                own = numbers(rows, ORDER + name)[places]
                found.append(np.stack([asked, times := numbers(rows, TIME)[own], np.full(len(own), number), own]))
                found[-1] = found[-1][:, (times >= first) & (times <= last)]
        every = np.concatenate(found, axis=1)
        is_unique = np.bincount(every[0]).max(initial=0) < 2
        order = np.argsort(every[0]) if is_unique else np.lexsort(every[::-1])
        self.groups, self.times, self.parts, self.rows = every[:, order]
        """Rows with one key have one group."""
        self._edges = np.append(0, np.cumsum(np.bincount(self.groups, minlength=len(wanted))))

    def __len__(self) -> int:
        return len(self.times)

    def first_between(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """For each key, its earliest row in that span, both ends included."""
        return self._within(self._search(first), first, last)

    def last_between(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return self._within(self._search(last + 1) - 1, first, last)

    def times_at(self, places: np.ndarray) -> np.ndarray:
        """That of `NONE` is earlier than any."""
        return np.append(self.times, np.iinfo(np.int64).min // 2)[places]

    def has_passed(self, stage: str) -> np.ndarray:
        """For each row, and then False for `NONE`."""
        return np.append(self.rows < np.array([each.cursor(stage) for each in self._parts])[self.parts], False)

    def is_in(self, part: Part, rows: range) -> np.ndarray:
        """For each row, and then False for `NONE`."""
        number = self._parts.index(part) if part in self._parts else NONE
        return np.append((self.parts == number) & (self.rows >= rows.start) & (self.rows < rows.stop), False)

    def by_part(self, places: np.ndarray) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Yields each part with those of `places` that are in it, as indexes of those, and their rows."""
        owners = np.append(self.parts, NONE)[places]
        for number in np.flatnonzero(np.bincount(owners + 1)[1:]):
            own = np.flatnonzero(owners == number)
            yield self._parts[number], own, self.rows[places[own]]

    def _search(self, times: np.ndarray) -> np.ndarray:
        """Bisects every key's rows at once, for the first that is not earlier."""
        low, high = self._edges[self._asked], self._edges[self._asked + 1]
        while len(open_ := np.flatnonzero(low < high)):
            middle = (low[open_] + high[open_]) // 2
            is_earlier = self.times[middle] < times[open_]
            low[open_], high[open_] = (
                np.where(is_earlier, middle + 1, low[open_]),
                np.where(is_earlier, high[open_], middle),
            )
        return low

    def _within(self, places: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        places = np.where((places >= self._edges[self._asked]) & (places < self._edges[self._asked + 1]), places, NONE)
        times = self.times_at(places)
        return np.where((times >= first) & (times <= last), places, NONE)


def _equal_pairs(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in each of two sorted arrays that hold equal values. None is twice in `wanted`."""
    if len(keys) <= len(wanted):
        asked = np.minimum(np.searchsorted(wanted, keys), len(wanted) - 1)
        return (places := np.flatnonzero(wanted[asked] == keys)), asked[places]
    starts = np.searchsorted(keys, wanted)
    asked = np.flatnonzero(keys[np.minimum(starts, len(keys) - 1)] == wanted)
    counts = np.searchsorted(keys, wanted[asked], "right") - starts[asked]
    return np.repeat(starts[asked] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()), np.repeat(
        asked, counts
    )
