"""Decodes splits into the rows of a DataFrame, for a transform."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.ingest.routing import BatchRouting, RowSender
from streamfit.protocol.splits import ORIGIN, Place, SplitReport
from streamfit_connectors.records.contract import Cause, Column, Decoded, Reject
from streamfit_connectors.records.rejects import excerpt

DECODED = "decoded"
"""Ends the key of a split that only accounts for the decoder's rejects, as its rows went to a transform."""
Origin = tuple[Place, int]
"""A split, and a record's position in it."""
Reader = Callable[[Sequence[Column]], Iterable[Decoded]]
"""Decodes the same input each time that it is called."""
_RAW = "_streamfit_"
_SPARK_TYPES = {"bool": "boolean", "int64": "long", "float32": "float", "float64": "double"}
_SPARK_TYPES |= {"int32": "int", "int16": "short", "int8": "byte"}


@dataclass
class DecodeReport:
    """What decoding one split showed."""

    split: SplitReport
    found: set[Column] = field(default_factory=set)
    """As `Decoded.found`."""
    rows: int = 0
    filled: set[str] = field(default_factory=set)
    """The columns that have a value in any of the rows."""


@dataclass(frozen=True)
class Mailbox:
    """Where tasks leave their reports for the driver."""

    accumulator: Any
    name: str


@dataclass(frozen=True)
class DecodeRequest:
    """Which records of the input a frame is to hold, and in which types."""

    columns: tuple[Column, ...]
    """One whose type is "null" is not decoded."""
    narrower: tuple[tuple[Column, ...], ...] = ()
    """Records that fit any of these are in another frame."""
    excluded: Mapping[Origin, str] = field(default_factory=dict)
    """Records on which the transform raises, with the error."""
    routing: BatchRouting | None = None
    """Where rejects are accounted for."""
    mailbox: Mailbox | None = None

    def schema(self, place: str, *further: str) -> str:
        """The frame's, in Spark's words. `place` is the type of a split's name."""
        kinds = {index: _SPARK_TYPES.get(each.dtype, each.dtype) for index, each in enumerate(self.columns)}
        fields = [
            f"{raw_name(index)} {f'array<{kind}>' if self.columns[index].shape else kind}"
            for index, kind in kinds.items()
            if kind != "null"
        ]
        return ", ".join([*fields, f"{ORIGIN} struct<place: {place}, position: long>", *further])


def raw_name(index: int) -> str:
    """A decoded column's name before the transform, by which it can be recognised in a plan."""
    return f"{_RAW}{index}"


def is_raw_name(name: str) -> bool:
    return name.startswith(_RAW)


class SplitDecoder:
    """Gives one split's rows for a request, and reports on the split when it is finished."""

    def __init__(self, request: DecodeRequest, sender: RowSender, place: Place) -> None:
        self._request = request
        self._sender = sender
        self._place = place
        self._excluded = {position: why for (where, position), why in request.excluded.items() if where == place}
        self.split = sender.open((place, DECODED))
        self._report = DecodeReport(self.split)
        self.accepted = np.empty(0, np.int64)
        """The positions in the last run that were not rejected."""

    def rows(self, read: Reader) -> Iterator[pa.RecordBatch]:
        request = self._request
        names = [raw_name(index) for index, column in enumerate(request.columns) if column.dtype != "null"]
        elsewhere = [run.positions for columns in request.narrower for run in read(_typed(columns))]
        left_out = np.concatenate([np.array(list(self._excluded), np.int64), *elsewhere])
        for run in read(_typed(request.columns)):
            self._note(run)
            self.split.account(replace(run, rejects=[*run.rejects, *self._failed(run)]), self._place)
            self.accepted = run.positions[~np.isin(run.positions, list(self._excluded))]
            kept = ~np.isin(run.positions, left_out)
            if kept.any():
                positions = pa.array(run.positions, pa.int64())
                origin = pa.StructArray.from_arrays(
                    [pa.repeat(self._place, len(positions)), positions], ["place", "position"]
                )
                rows = pa.record_batch([*run.rows.columns, origin], [*names, ORIGIN])
                yield rows if kept.all() else rows.filter(kept)

    def finish(self) -> None:
        self._sender.report(self.split)
        if mailbox := self._request.mailbox:
            mailbox.accumulator.add({mailbox.name: {self._place: self._report}})

    def _note(self, run: Decoded) -> None:
        report, columns = self._report, zip(run.rows.schema.names, run.rows.columns, strict=True)
        report.found.update(map(_as_typed, run.found))
        report.rows += run.rows.num_rows
        report.filled.update(name for name, values in columns if values.null_count < len(values))

    def _failed(self, run: Decoded) -> Iterator[Reject]:
        for row in np.flatnonzero(np.isin(run.positions, list(self._excluded))):
            position, (record,) = int(run.positions[row]), run.rows.slice(row, 1).to_pylist()
            reason = f"`transform` raised: {self._excluded[position]}"
            yield Reject(position, Cause.TRANSFORM_ERROR, reason, excerpt(record))


def _typed(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.dtype != "null"]


def _as_typed(column: Column) -> Column:
    """A set would not tell a guessed column from one that holds text."""
    return replace(column, dtype="null" if column.guessed else column.dtype, guessed=False, fill=None)
