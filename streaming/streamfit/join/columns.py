"""Stores events under the columns that they were read as, and makes the models' columns of them when they are due."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

import numpy as np
import pyarrow as pa

from streamfit.config.labels import LabelSource, LabelSources
from streamfit.join.reading import as_value
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.schema import late_share_column, weight_column
from streamfit_connectors.records.arrays import arrow_type, batch_of, pick
from streamfit_connectors.records.conform import conform
from streamfit_connectors.records.contract import Column, Decoded
from streamfit_connectors.records.names import listing, sources

_DATA = "data:"


def stored_name(column: Column) -> str:
    """It spells out the whole column, so that the values can be read as another."""
    own = {
        each.name: getattr(column, each.name)
        for each in fields(column)
        if each.compare and getattr(column, each.name) != each.default
    }
    return _DATA + json.dumps(own, separators=(",", ":"))


def as_fields(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Stored events under the names of their fields, with values as near to their records' as they can be."""
    found: dict[str, pa.Array] = {}
    for name in (name for name in rows.schema.names if name.startswith(_DATA)):
        for field, values in _fields_of(json.loads(name.removeprefix(_DATA)), rows.column(name)):
            found.setdefault(field, values)
    return batch_of(list(found.values()), list(found), len(rows))


def _fields_of(column: Mapping[str, Sequence[str]], values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    is_list, parts = "shape" in column, column.get("parts", ())
    elements = values.flatten() if is_list else values
    if classes := column.get("classes"):
        elements = pa.array(classes).take(elements.cast(pa.int64()))
    if parts:
        yield from ((part, elements[place :: len(parts)]) for place, part in enumerate(parts))
    elif is_list and (len(elements) != len(values) or not pa.types.is_fixed_size_list(values.type)):
        lists = values.cast(pa.list_(values.type.value_type))
        offsets = lists.offsets.to_numpy()
        yield str(column["name"]), pa.ListArray.from_arrays(offsets - offsets[0], elements) if classes else lists
    else:
        yield str(column["name"]), elements


class ModelColumns:
    """The columns that the nodes take: those of the events, the labels, and each label's weight."""

    def __init__(self, columns: Sequence[Column], label_sources: LabelSources) -> None:
        self.columns = tuple(columns)
        self.of_labels: dict[str, list[Column]] = {}
        made = set()
        for source in label_sources:
            own = self.of_labels[source.name] = [each for each in columns if set(sources(each)) & set(source.labels)]
            if shared := next((each for each in own if not set(sources(each)) <= set(source.labels)), None):
                raise ConfigError(f"labels: {listing(shared.parts)} lie in one output, so they need one source.")
            made |= {*own, *map(weight_column, source.labels), late_share_column(source.name)}
        self.of_events = [each for each in columns if each not in made]
        self._stored = {each: stored_name(each) for each in self.of_events}

    def events(self, rows: pa.RecordBatch) -> Decoded:
        """Those that were stored for another model, or before there was one, are checked and converted now."""
        stored = set(rows.schema.names)
        others = [each for each, name in self._stored.items() if name not in stored]
        checked = conform(as_fields(rows), others) if others else Decoded(rows, np.arange(len(rows)), [], len(rows))
        converted = dict(zip(others, checked.rows.columns, strict=False))
        arrays = [
            converted[each] if each in converted else pick(rows.column(name), checked.positions)
            for each, name in self._stored.items()
        ]
        found = batch_of(arrays, [each.name for each in self.of_events], len(checked.positions))
        return Decoded(found, checked.positions, checked.rejects, len(rows))

    def labels(self, source: LabelSource, values: Mapping[str, pa.Array]) -> Decoded:
        return conform(pa.record_batch(dict(values)), self.of_labels[source.name])

    def require_default(self, source: LabelSource, types: Mapping[str, pa.DataType]) -> None:
        if (default := source.join.default) is None:
            return
        found = self.labels(source, {label: pa.repeat(as_value(default, kind), 1) for label, kind in types.items()})
        if found.rejects:
            raise ConfigError(f"{source.section}.default: the model cannot learn it. {found.rejects[0].reason}.")
        if source.join.wait is not None and any(np.any(each.to_pylist()) for each in found.rows.columns):
            raise ConfigError(f"{source.section}.wait: the `default` must be the negative: 0, or the first class.")

    def assembled(self, events: pa.RecordBatch, others: Mapping[Column, pa.Array]) -> pa.RecordBatch:
        """Rows for the nodes. Any label or weight that `others` lacks is 0."""
        given = dict(zip(self.of_events, events.columns, strict=True)) | dict(others)
        arrays = [
            given[each].cast(arrow_type(each)) if each in given else _zeros(each, len(events)) for each in self.columns
        ]
        return pa.record_batch(arrays, [each.name for each in self.columns])


def _zeros(column: Column, count: int) -> pa.Array:
    zeros = pa.array(np.zeros(count * column.size, column.dtype))
    return pa.FixedSizeListArray.from_arrays(zeros, column.size) if column.shape else zeros
