"""A batch as a `fitting.Sample`, which reads no more than it is asked for, and that once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from streamfit.config.labels import LabelSources
from streamfit.engine.fitting import Sample
from streamfit.features.profile import HEAD_ROWS, Profiles, profiles_of, surveyed_columns
from streamfit.join.columns import as_fields
from streamfit.join.parts import Part
from streamfit.join.reading import as_value
from streamfit.sources.batch import Batch
from streamfit.sources.joined_batch import JoinedBatch
from streamfit_connectors.records.arrays import element_type
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column

if TYPE_CHECKING:
    from streamfit.engine.loader import BatchLoader


class BatchSample:
    """The records of a batch."""

    def __init__(self, loader: BatchLoader, batch: Batch) -> None:
        self._loader, self._batch = loader, batch
        self._fields: dict[bool, list[Column]] = {}
        self._profiles: dict[tuple[Column, ...], Profiles] = {}

    def fields(self, extended: bool) -> list[Column]:
        if extended not in self._fields:
            self._fields[extended] = self._loader.fields(self._batch, extended)
        return self._fields[extended]

    def profiles(self, fields: Sequence[Column]) -> Profiles:
        if (key := tuple(fields)) not in self._profiles:
            rows = self._loader.first_rows(self._batch, surveyed_columns(fields))
            self._profiles[key] = profiles_of(fields, pa.Table.from_batches([rows])) if rows else Profiles([])
        return self._profiles[key]


class StoredSample:
    """Events that have been waiting since before there was a model."""

    def __init__(self, fields: Sequence[Column], parts: Sequence[Part]) -> None:
        self._fields, self._parts = list(fields), parts

    def fields(self, extended: bool) -> list[Column]:
        return self._fields

    def profiles(self, fields: Sequence[Column]) -> Profiles:
        pieces, room = [], HEAD_ROWS
        for part in (each for each in self._parts if each.layout == self._parts[-1].layout):
            if room > 0:
                pieces.append(as_fields(part.rows().slice(0, room)))
            room -= part.count
        return profiles_of(fields, pa.Table.from_batches(pieces))


class LabelledSample:
    """Events, and beside them the labels' own values. The two are not matched, as few labels may have come yet."""

    def __init__(
        self,
        events: Sample,
        sources: LabelSources,
        types: Mapping[str, str],
        values: Callable[[], Mapping[str, pa.Array]],
    ) -> None:
        self._events, self._sources, self._values = events, sources, values
        self._labels = [Column(label, dtype, loose=True) for label, dtype in types.items()]

    def fields(self, extended: bool) -> list[Column]:
        own = self._own(self._events.fields(extended))
        return own and [*own, *self._labels]

    def profiles(self, fields: Sequence[Column]) -> Profiles:
        profiles, seen = self._events.profiles(self._own(fields)), self._values()
        defaults = {label: each.join.default for each in self._sources for label in each.labels}
        for column in self._labels:
            default = pa.repeat(as_value(defaults[column.name], element_type(column.dtype)), 1)
            values = pa.concat_arrays([default, *([seen[column.name]] if column.name in seen else [])])
            (own := Profiles([column])).add(pa.record_batch([values], [column.name]))
            profiles[column.name] = replace(own[column.name], is_apart=True)
        return profiles

    def _own(self, fields: Sequence[Column]) -> list[Column]:
        return [each for each in fields if not find_column(each.name, [label.name for label in self._labels])]


def sample_of(loader: BatchLoader, batch: Batch) -> Sample:
    if not isinstance(batch, JoinedBatch):
        return BatchSample(loader, batch)
    readings = [(each, loader.label_reading(each)) for each in batch.labels]

    def values() -> dict[str, pa.Array]:
        found: dict[str, pa.Array] = {}
        for each, reading in readings:
            if each.batch and (rows := loader.first_rows(each.batch, reading.columns)):
                found |= reading.split(rows)[2]
        return found

    types = {label: dtype for _, reading in readings for label, dtype in reading.types.items()}
    return LabelledSample(BatchSample(loader, batch.events), tuple(each.source for each in batch.labels), types, values)
