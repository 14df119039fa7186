"""Reads a whole sample file in bounded memory: its format, its columns' types, and what the columns hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.protocol.errors import ConfigError, InputError
from streamfit_connectors.records.checks.kinds import CODE
from streamfit_connectors.records.contract import Column, Decoded, Reject
from streamfit_connectors.records.files import data_format
from streamfit_connectors.records.formats import DEFAULTS, FormatOptions, make_format
from streamfit_connectors.records.lines import TextFile
from streamfit_connectors.records.names import fold, parents_of
from streamfit_connectors.records.rejects import BadInput

_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".tfrecord": "tfrecord", ".tfrecords": "tfrecord"}
NEEDS_HEADER = "Add a first line that names them, or write the job by hand and name them with `columns`."
_NO_FIELD = Column("\0", "string", loose=True)
"""An optional column that no file has. Asking for it alone brings out a file's other fields, or its faults."""
_MOST_FIELDS = 2000
"""Later fields are not added beyond this, or records that use their data as keys would each add a column."""
_DISTINCT_TEXTS = 20_000
_DISTINCT_NUMBERS = 100
_LARGEST = np.finfo(np.float32).max


@dataclass
class Moments:
    """The running mean and spread of some numbers."""

    count: int = 0
    mean: float = 0
    squares: float = 0

    def add(self, numbers: np.ndarray) -> None:
        if len(numbers):
            count, shift = self.count + len(numbers), numbers.mean() - self.mean
            self.squares += numbers.var() * len(numbers) + shift**2 * self.count * len(numbers) / count
            self.mean += shift * len(numbers) / count
            self.count = count

    def scale(self) -> tuple[float, float]:
        """The mean and the standard deviation, rounded, and safe to divide by."""
        deviation = float(f"{np.sqrt(self.squares / max(self.count, 1)):.3g}")
        return float(f"{self.mean:.6g}"), deviation if deviation > 1e-30 else 1.0


@dataclass
class Profile:
    """What one column holds."""

    column: Column
    present: int = 0
    """Values, or elements of lists, that are neither missing nor beyond a float32."""
    has_missing: bool = False
    has_non_finite: bool = False
    distinct: set[Any] = field(default_factory=set)
    """The values seen, until there are too many for classes, or enough to size a hash table."""
    lengths: set[int] = field(default_factory=set)
    numbers: Moments = field(default_factory=Moments)
    sums: Moments = field(default_factory=Moments)
    """The mean and spread of the lists' sums."""

    @property
    def is_numeric(self) -> bool:
        return self.column.dtype not in ("string", "binary", "date", "timestamp")

    def add(self, rows: pa.Array) -> None:
        values = rows.flatten() if self.column.shape else rows
        self.has_missing |= bool(rows.null_count or values.null_count)
        if self.is_numeric:
            numbers = values.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
            finite = np.abs(numbers) <= _LARGEST
            self.has_non_finite |= not finite.all()
            usable = finite & values.is_valid().to_numpy(zero_copy_only=False)
            self.numbers.add(numbers[usable])
            if self.column.shape:
                owners = pc.list_parent_indices(rows).to_numpy()
                self.sums.add(np.bincount(owners[usable], numbers[usable], len(rows)))
            values = values.filter(usable)
        if self.column.shape:
            self.lengths.update(pc.list_value_length(rows).drop_null().unique().to_pylist())
        values = values.drop_null()
        self.present += len(values)
        most = _DISTINCT_NUMBERS if self.is_numeric else _DISTINCT_TEXTS if self.column.dtype == "string" else 0
        if len(self.distinct) < most:
            self.distinct.update(values.unique()[:most].to_pylist())


@dataclass
class Trial:
    """How a job's columns fare on the whole sample."""

    rows: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Reject] = field(default_factory=dict)
    """The first reject of each cause."""


class Sample:
    """A sample file. Each method reads it anew."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.format = _format_of(path, file)
            self._decoder = make_format(FormatOptions.model_validate({"format": self.format}))
            self.first_columns = self._decoder.infer_file(file, path.name)
            """The columns that the first records suggest."""

    def columns(self) -> list[Column]:
        """Every field, with a type that holds all of its values, however late they come."""
        if not (columns := self.first_columns):
            raise self._unreadable()
        while True:
            # A column that has had no value is not asked for, so that the decoder reports it once it has one.
            typed = [each for each in columns if not each.guessed]
            for run in self._runs(typed or [_NO_FIELD]):
                columns = _widened(columns, run.found)
            if [each for each in columns if not each.guessed] == typed:
                records = parents_of(each.name for each in columns)
                return [each for each in columns if not (each.guessed and each.name in records)]

    def profiles(self, columns: Sequence[Column]) -> list[Profile]:
        """Measures each column. A value that does not fit counts as missing, so the rest of its record still counts."""
        profiles = [Profile(column) for column in columns]
        for run in self._runs([replace(column, lenient=True) for column in columns]):
            for profile, values in zip(profiles, run.rows.columns, strict=True):
                profile.add(values)
        return profiles

    def trial(self, columns: Sequence[Column]) -> Trial:
        trial = Trial()
        for run in self._runs(columns):
            trial.rows += len(run.rows)
            for reject in run.rejects:
                trial.causes[reject.cause] += reject.count
                trial.examples.setdefault(reject.cause, reject)
        return trial

    def describe(self, reject: Reject) -> str:
        place = "" if reject.position is None else f"{self._decoder.position_unit} {reject.position + 1}: "
        return place + reject.reason

    def _runs(self, columns: Sequence[Column]) -> Iterator[Decoded]:
        with self._open() as file:
            yield from self._decoder.read_file(file, self.path.name, columns, (0, self.path.stat().st_size))

    def _unreadable(self) -> InputError:
        reasons = [each.reason for each in self.trial([_NO_FIELD]).examples.values()]
        if any("no header" in reason for reason in reasons):
            return InputError(f"{self.path} has no header, so its columns have no names. {NEEDS_HEADER}")
        reason = next(iter(reasons), "it has no records")
        return InputError(f"No record of {self.path} can be read as {self.format}: {reason}.")

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}.") from None


def _widened(columns: list[Column], found: Sequence[Column]) -> list[Column]:
    """Adds the fields that a run brought, and widens the types that did not hold its values."""
    by_name = {each.name: each for each in columns}
    spellings = {fold(name): name for name in by_name} if found else {}
    for column in found:
        name = column.name if column.name in by_name else spellings.setdefault(fold(column.name), column.name)
        if (known := by_name.get(name)) is None:
            if len(by_name) < _MOST_FIELDS:
                by_name[name] = column
        elif known.guessed:
            by_name[name] = replace(column, name=name)
        elif not column.guessed:
            by_name[name] = replace(known, dtype=_common(known.dtype, column.dtype), shape=known.shape or column.shape)
    return list(by_name.values())


def _common(known: str, found: str) -> str:
    """The narrowest type that holds the values of both."""
    if found in (known, CODE):
        return "string" if found == CODE and "int" in known else known
    kinds = {"int64" if "int" in each else "float64" if "float" in each else each for each in (known, found)}
    for family in (("bool", "int64", "float64"), ("date", "timestamp")):
        if kinds <= set(family):
            return max(kinds, key=family.index)
    return "binary" if "binary" in kinds else "string"


def _format_of(path: Path, file: BinaryIO) -> str:
    named = (_SUFFIXES[each] for each in map(str.lower, path.suffixes) if each in _SUFFIXES)
    if found := data_format(file.read(64)) or next(named, None):
        return found
    with suppress(BadInput):  # the decoder will say what is wrong
        if TextFile(file, DEFAULTS).head.lstrip().startswith(b"{"):
            return "json"
    return "csv"
