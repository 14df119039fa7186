"""Checks a run of records column by column, and keeps the rows that pass."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..arrays import batch_of, element_type, interleave, is_list, nulls, offsets_of, pick, plain
from ..contract import Cause, Column, Decoded
from ..rejects import Faults, excerpt
from .kinds import other_types
from .numerals import PLAIN, POINT, Notation
from .scalars import Checked, check
from .vectors import Vectors, is_ml_vector, length_fits, unpack, wrong_length


class RowChecker:
    """Checks and converts a run of records. `add` takes each wanted column in turn, and `finish` gives the result."""

    def __init__(self, faults: Faults, max_pixels: int, notation: Notation = POINT) -> None:
        self.faults = faults
        self._max_pixels = max_pixels
        self._notation = notation
        self._all = np.arange(len(faults.bad))
        self._names: list[str] = []
        self._columns: list[tuple[np.ndarray, pa.Array]] = []
        self._found: list[Column] = []
        self._supplied: set[str] = set()
        self._steps: dict[str, np.ndarray] = {}
        """Each row's length in each ragged column, before it is truncated."""

    def add(self, column: Column, source: pa.Array) -> None:
        """Take a column from one array, in which a column with parts is already joined."""
        self._names.append(column.name)
        self._columns.append((self._convert_leniently if column.lenient else self._convert)(column, plain(source)))

    def add_fields(self, column: Column, fetch: Callable[[Column], pa.Array]) -> None:
        """Take a column from its field or its parts, which `fetch` is asked for as columns of their own."""
        if not column.parts:
            return self.add(column, fetch(column))
        parts = [replace(column, name=name, shape=(), parts=()) for name in column.parts]
        pieces = [self._convert(part, plain(fetch(part))) for part in parts]
        rows = self.faults.good()
        arrays = [_select(piece, rows) for piece in pieces]
        if len({array.type for array in arrays}) > 1:
            arrays = [array.cast(element_type(column.dtype)) for array in arrays]
        joined = Vectors(rows, np.full(len(rows), len(parts)), interleave(arrays))
        joined = self._right_length(column, joined)
        self._names.append(column.name)
        self._columns.append((joined.rows, _pack(column, joined.lengths, joined.elements)))

    def finish(self) -> Decoded:
        rows = self.faults.good()
        batch = batch_of([_select(piece, rows) for piece in self._columns], self._names, len(rows))
        positions, rejects = self.faults.positions[rows], self.faults.rejects()
        return Decoded(batch, positions, rejects, len(self._all), self._found, frozenset(self._supplied))

    def _convert_leniently(self, column: Column, source: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """Every row, with a null where its value does not fit."""
        apart = RowChecker(self.faults.ignored(), self._max_pixels, self._notation)
        piece = apart._convert(column, source)
        values = _select(piece, apart.faults.good())
        if (bad := apart.faults.bad).any():
            values = values.take(pa.array(np.cumsum(~bad) - 1, mask=bad))
        return self._all, values

    def _convert(self, column: Column, source: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """The rows that may have a value, and their values. Bad rows take no room, however wide."""
        if column.fill is not None and source.null_count < len(source):
            self._supplied.add(column.name)
        is_single = not column.shape or (column.size == 1 and not (column.loose or column.ragged or source.null_count))
        if is_single and not (is_list(source.type) or is_ml_vector(source.type)):
            checked = _check(source, column, self._notation)
            self._blame(column, checked, source, self._all, None)
            return self._all, _pack(column, np.ones_like(self._all), checked.values)

        vectors = self._right_length(column, unpack(source, column, self.faults, self._max_pixels))
        if column.ragged:
            self._match_steps(column, vectors)
            vectors = vectors.truncated(column)
        checked = _check(vectors.elements, column, self._notation)
        self._blame(column, checked, vectors.elements, vectors.rows, vectors.lengths)
        values = _pack(column, vectors.lengths, checked.values)
        if not source.null_count:
            return vectors.rows, values
        absent = np.flatnonzero(nulls(source))
        stand_in = _stand_in(column)
        if stand_in.problems:
            _, cause, why = stand_in.problems[0]
            self.faults.add(absent, cause, f"{column.name} is missing{why}")
            return vectors.rows, values
        filler = _pack(column, np.array([len(stand_in.values)]), stand_in.values)
        if column.fill is None:
            filler = pa.nulls(1, filler.type)
        index = np.full(len(source), len(values))
        index[vectors.rows] = np.arange(len(values))
        rows = self.faults.good()
        return rows, pa.concat_arrays([values.cast(filler.type), filler]).take(index[rows])

    def _right_length(self, column: Column, vectors: Vectors) -> Vectors:
        if column.loose and column.shape:
            return vectors
        right = length_fits(vectors.lengths, column)
        if column.loose and not right.all():
            self._found.append(replace(column, shape=(1,)))
        self.faults.add(
            vectors.rows[~right],
            Cause.WRONG_LENGTH,
            lambda row: wrong_length(column, vectors.lengths[np.searchsorted(vectors.rows, row)]),
        )
        return vectors.keep(right)

    def _match_steps(self, column: Column, vectors: Vectors) -> None:
        """Note a ragged column's lengths, and fault the rows in which the column that it follows has another."""
        steps = self._steps[column.name] = np.full(len(self._all), _fill_size(column) // column.step_size)
        steps[vectors.rows] = vectors.lengths // column.step_size
        if (others := self._steps.get(column.same_length_as or "")) is not None:
            unequal = steps != others
            self.faults.add(
                np.flatnonzero(unequal) if column.fill is not None else vectors.rows[unequal[vectors.rows]],
                Cause.WRONG_LENGTH,
                lambda row: f"{column.name} has length {steps[row]}, and {column.same_length_as} has {others[row]}",
            )

    def _blame(
        self, column: Column, checked: Checked, source: pa.Array, rows: np.ndarray, lengths: np.ndarray | None
    ) -> None:
        """Fault the rows that own the elements with problems."""
        if column.loose and not column.lenient:
            refused = np.any([np.zeros(len(source), bool), *(mask for mask, _, _ in checked.problems)], axis=0)
            self._found += other_types(column, plain(source), refused, self._notation)
        if not checked.problems:
            return
        offsets = np.arange(len(rows) + 1) if lengths is None else offsets_of(lengths)
        for mask, cause, why in checked.problems:

            def reason(row: int, mask: np.ndarray = mask, cause: Cause = cause, why: str = why) -> str:
                index = int(np.searchsorted(rows, row))
                place = int(mask[offsets[index] : offsets[index + 1]].argmax())
                name = _element_name(column, place)
                if cause == Cause.MISSING_VALUE:
                    return f"{name} is missing{why}"
                return f"{name}: {show(value_at(source, offsets[index] + place))} {why}"

            owners = np.unique(np.searchsorted(offsets, np.flatnonzero(mask), side="right") - 1)
            self.faults.add(rows[owners], cause, reason)


def _check(elements: pa.Array, column: Column, notation: Notation = POINT) -> Checked:
    """Convert a column's elements, and hold them to its interval."""
    checked = check(elements, replace(column, fill=None) if isinstance(column.fill, tuple) else column, notation)
    if column.interval:
        low, high = column.interval
        values = checked.values.to_numpy(zero_copy_only=False)
        if high is None:
            checked.refuse(values < low, f"is below {low:g}")
        else:
            checked.refuse((values < low) | (values > high), f"is not from {low:g} to {high:g}")
    return checked


def _fill_size(column: Column) -> int:
    """The elements of a missing vector's stand-in. A single `fill` makes one step of a ragged column."""
    if isinstance(column.fill, tuple):
        return len(column.fill)
    return column.step_size if column.ragged else column.size


def _stand_in(column: Column) -> Checked:
    """The elements that replace a missing vector, or the problem with them."""
    if not isinstance(column.fill, tuple):
        return _check(pa.nulls(_fill_size(column)), column)
    elements = [_check(pa.nulls(1), replace(column, fill=each)) for each in column.fill]
    values = pa.concat_arrays([pa.nulls(0, element_type(column.dtype)), *(each.values for each in elements)])
    return Checked(values, problems=[problem for each in elements for problem in each.problems])


def value_at(array: pa.Array, index: int) -> object:
    """One value for a message, even if it is broken text or a date that Python cannot hold."""
    try:
        return (array.view(pa.binary()) if array.type == pa.string() else array)[index].as_py()
    except (ValueError, OverflowError, KeyError, pa.ArrowException):
        return f"<{array.type}>"


def show(value: object) -> str:
    text = excerpt(value)[:60]
    return f"'{text}'" if isinstance(value, str | bytes) and not re.fullmatch(PLAIN, text) else text


def _element_name(column: Column, place: int) -> str:
    if column.parts:
        return column.parts[place]
    return f"{column.name}[{place}]" if column.size > 1 else column.name


def _pack(column: Column, lengths: np.ndarray, elements: pa.Array) -> pa.Array:
    if not column.shape:
        return elements
    if column.loose or column.ragged:
        return pa.ListArray.from_arrays(offsets_of(lengths), elements)
    return pa.FixedSizeListArray.from_arrays(elements, column.size)


def _select(piece: tuple[np.ndarray, pa.Array], rows: np.ndarray) -> pa.Array:
    held, values = piece
    return values if len(held) == len(rows) else pick(values, np.searchsorted(held, rows))
