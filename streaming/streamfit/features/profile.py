"""Measures what a column holds, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit_connectors.records.checks.kinds import text_kind
from streamfit_connectors.records.checks.numerals import POINT
from streamfit_connectors.records.checks.scalars import check
from streamfit_connectors.records.contract import Column

HEAD_ROWS = 50_000
HEAD_BYTES = 64 << 20
"""Of all columns together. Beyond either, rows only add to the counts, the lengths and the classes."""
MOST_CLASSES = 1000


@dataclass
class Profile:
    """What one column holds."""

    column: Column
    present: int = 0
    """Values, or elements of lists, that are not missing."""
    is_whole: bool = True
    distinct: set[Any] = field(default_factory=set)
    """The values seen, until there are too many for classes."""
    lengths: set[int] = field(default_factory=set)
    pieces: list[pa.Array] = field(default_factory=list)
    is_apart: bool = False
    """Whether its rows are not those of the other columns, as with late labels."""

    @property
    def is_numeric(self) -> bool:
        return self.column.dtype not in ("string", "binary", "date", "timestamp")

    @cached_property
    def head(self) -> pa.Array:
        """The first rows, once all have been added."""
        return pa.concat_arrays(self.pieces) if self.pieces else pa.nulls(0)

    @cached_property
    def values(self) -> pa.Array:
        """Their values that are not missing."""
        return self._present(self.head) if self.pieces else self.head

    def add(self, rows: pa.Array, is_head: bool) -> None:
        self.pieces += [rows] * is_head
        values = self._present(rows)
        self.present += len(values)
        if pa.types.is_floating(values.type):
            self.is_whole &= bool(np.all(values.to_numpy() % 1 == 0))
        if self.column.shape:
            self.lengths.update(pc.list_value_length(rows).drop_null().unique().to_pylist())
        elif len(self.distinct) <= MOST_CLASSES and (self.is_numeric or self.column.dtype == "string"):
            self.distinct.update(values.unique()[: MOST_CLASSES + 1].to_pylist())

    def _present(self, rows: pa.Array) -> pa.Array:
        values = (rows.flatten() if self.column.shape else rows).drop_null()
        return values.filter(pc.is_finite(values)) if pa.types.is_floating(values.type) else values


class Profiles(dict[str, Profile]):
    """The profiles of a source's columns, by their names."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__({column.name: Profile(column) for column in columns})
        self._rows = self._bytes = 0

    def add(self, rows: pa.RecordBatch) -> None:
        is_head = self._rows < HEAD_ROWS and self._bytes < HEAD_BYTES
        self._rows, self._bytes = self._rows + len(rows), self._bytes + rows.nbytes
        for profile, values in zip(self.values(), rows.columns, strict=True):
            profile.add(values, is_head)


def surveyed_columns(fields: Sequence[Column]) -> list[Column]:
    """How to read fields for `profiles_of`. Whole numbers come as text, as the first records may hide codes."""
    readable = (each for each in fields if each.name and each.dtype != "binary")
    return [
        replace(each, dtype="string" if each.dtype == "int64" and not each.shape else each.dtype, lenient=True)
        for each in readable
    ]


def profiles_of(fields: Sequence[Column], rows: pa.Table) -> Profiles:
    """Measures rows that were read as `surveyed_columns`."""
    typed, arrays = [], []
    for column in (each for each in fields if each.name in rows.column_names):
        values = rows[column.name].combine_chunks()
        if column.dtype == "int64" and not column.shape:
            kinds = {text_kind(text, POINT) for text in values.drop_null().unique().to_pylist()} - {None, "bool"}
            dtype = "int64" if kinds <= {"int64"} else "float64" if kinds <= {"int64", "float64"} else "string"
            column = replace(column, dtype=dtype)
            values = check(values, column).values
        typed.append(column)
        arrays.append(values)
    profiles = Profiles(typed)
    profiles.add(pa.record_batch(arrays, [each.name for each in typed]))
    return profiles
