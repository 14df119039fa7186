"""Finds, for each place along the axes of a new weight, the place that it had in the saved one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from streamfit.learning.migration.axes import LABEL, NOTHING, UNTRACED, Axes, Axis, Name, numbered_repeats
from streamfit.learning.migration.vocabularies import earlier_rows


@dataclass
class Alignment:
    """One axis of a weight that both models have."""

    earlier: np.ndarray
    """For each place, the saved one, or -1."""
    lost: np.ndarray
    """The saved places that held something, and that no place has now."""
    is_guessed: bool = False
    """Whether places were matched by their order, though their number has changed."""

    @classmethod
    def of(cls, earlier: np.ndarray, held: np.ndarray, is_guessed: bool = False) -> Alignment:
        """`held` marks the saved places that mattered."""
        unused = held.copy()
        unused[earlier[earlier >= 0]] = False
        return cls(earlier, np.flatnonzero(unused), is_guessed)

    @property
    def new(self) -> np.ndarray:
        return self.earlier < 0

    @property
    def is_copy(self) -> np.ndarray:
        """Marks the places that repeat an earlier one, as a new word does the unknown one."""
        repeats = np.ones(len(self.earlier), bool)
        repeats[np.unique(self.earlier, return_index=True)[1]] = False
        return repeats & ~self.new


class Aligner:
    """`pairs` has the saved key of each layer that both models have, and of each column that was renamed."""

    def __init__(self, old: Axes, new: Axes, pairs: Mapping[str, str]) -> None:
        self._old, self._new, self._pairs = old, new, pairs
        self.rows_of = cache(self._rows_of)

    def align(self, old: Axis, new: Axis, old_size: int, size: int) -> Alignment:
        everything = np.ones(old_size, bool)
        if old.vocabulary or new.vocabulary:
            is_same = new.vocabulary and self.saved_source(new.vocabulary) == old.vocabulary
            rows = self.rows_of(new.vocabulary)[0][:size] if is_same else np.empty(0, np.int64)
            earlier = np.append(np.where(rows < old_size, rows, -1), np.full(size - len(rows), -1))
            spare = np.arange(old_size) >= len(
                self._old.vocabularies.get(old.vocabulary or "", {}).get("words") or everything
            )
            return Alignment.of(earlier, ~spare)
        if old.names is None or new.names is None:
            return Alignment.of(np.where(np.arange(size) < old_size, np.arange(size), -1), everything, size != old_size)
        counts = [sum(each[0][0] == UNTRACED for each in names) for names in (old.names, new.names)]
        held = np.array([each[0][0] != NOTHING for each in old.names], bool)
        return Alignment.of(self.places(old.names, new.names), held, 0 < counts[0] != counts[1])

    def places(self, old: Sequence[list[Name]], new: Sequence[list[Name]]) -> np.ndarray:
        """A place goes by the first of its names whose source the saved axis also has."""
        listed = [(name, place) for place, names in enumerate(old) for name in names]
        known = dict(zip(numbered_repeats(name for name, _ in listed), (place for _, place in listed), strict=True))
        sources = {source for (source, _), _ in listed}
        chosen = [next((each for each in names if self.saved_source(each[0]) in sources), None) for names in new]
        return np.array(
            [
                known.get((self._saved_name(name), repeat), -1) if name else -1
                for name, repeat in numbered_repeats(chosen)
            ],
            np.int64,
        )

    def saved_source(self, source: str) -> str | None:
        is_given = source in (LABEL, UNTRACED, NOTHING) or source.startswith("<")
        return self._pairs.get(source, source if is_given else None)

    def _saved_name(self, name: Name) -> Name:
        source, value = name
        before, slash, last = value.rpartition("/")
        if source in self._new.vocabularies and last.isdecimal():
            rows = self.rows_of(source)[0]
            value = f"{before}{slash}{rows[int(last)] if int(last) < len(rows) else -1}"
        return self.saved_source(source) or "", value

    def _rows_of(self, vocabulary: str) -> tuple[np.ndarray, bool]:
        return earlier_rows(
            self._old.vocabularies.get(self.saved_source(vocabulary) or "", {}), self._new.vocabularies[vocabulary]
        )


def carried(fresh: np.ndarray, saved: np.ndarray, places: Sequence[np.ndarray]) -> np.ndarray:
    """`fresh` with the saved values wherever every axis has an earlier place."""
    if fresh.shape == saved.shape and all((each == np.arange(len(each))).all() for each in places):
        return saved
    found = [np.flatnonzero(each >= 0) for each in places]
    fresh = fresh.copy()
    fresh[np.ix_(*found)] = saved[np.ix_(*(each[own] for each, own in zip(places, found, strict=True)))]
    return fresh
