"""Which columns are read from each stream for the join, and what is made of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from streamfit.config.labels import Keying, LabelSource
from streamfit.config.settings import Scalar
from streamfit.config.validation import nearest
from streamfit.features.columns import is_numeric
from streamfit.join.lookup import fingerprints
from streamfit.protocol.errors import InputError
from streamfit_connectors.records.arrays import element_type
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, listing

OfMessage = Callable[[str], str | None]
"""Gives the column under which a source has a message's own `key` or `timestamp`, if it has those."""


class Fields:
    """The columns that a stream's records have shown. There may be none yet."""

    def __init__(self, fields: Sequence[Column], of_message: OfMessage, section: str, side: str) -> None:
        self._fields = {each.name: each for each in fields}
        self._of_message, self._section, self._side = of_message, section, side

    def __bool__(self) -> bool:
        return bool(self._fields)

    def get(self, name: str) -> Column | None:
        return self._fields.get(find_column(name, self._fields) or "")

    def require(self, name: str, key: str, advice: str = "") -> Column:
        """A field of the record beats the message's own."""
        if field := self.get(name):
            if field.shape:
                raise InputError(f"{self._section}.{key}: {name!r} of the {self._side} holds lists, and not one value.")
            return field
        if (own := self._of_message(name)) or not self:
            return Column(own or name, "string")
        raise InputError(
            f"{self._section}.{key}: the {self._side} have no column {name!r}. Found: {listing(list(self._fields))}."
            f"{nearest(name, self._fields)}{advice} Nothing was committed, so the corrected job will read this batch."
        )

    def keys(self, keying: Keying) -> list[Column]:
        """A record with no key is rejected. As an event, it would pass for one that got no label."""
        fields = (self.require(name, "key") for name in keying.key)
        return [Column(each.name, "string", form="numeric id" if is_numeric(each.dtype) else "id") for each in fields]

    def time(self, keying: Keying) -> Column:
        name = self.require(keying.time, "time").name if keying.time else self._of_message("timestamp") or "timestamp"
        return Column(name, "float64", form="time", day_first=keying.day_first, time_unit=keying.time_unit)


def milliseconds(seconds: pa.Array) -> np.ndarray:
    return np.round(seconds.to_numpy() * 1000).astype(np.int64)


def spell_time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat()


def as_value(value: Scalar | None, kind: pa.DataType) -> pa.Scalar:
    """A `default` or a `value`, in the type in which its label is stored."""
    if value is None or kind != pa.string():
        return pa.scalar(value if value is None else float(value), kind)
    return pa.scalar(str(value).lower() if isinstance(value, bool) else str(value))


@dataclass(frozen=True)
class LabelReading:
    """How one source's records become keys, times and the values of its labels."""

    keys: Sequence[Column]
    time: Column
    values: Mapping[str, Column]
    """By label. It is empty if a record's presence is the label."""
    presence: Scalar
    types: Mapping[str, str]
    """Each label's, as it is stored: "float64" or "string"."""

    @classmethod
    def of(cls, source: LabelSource, fields: Fields, with_classes: Sequence[str]) -> LabelReading:
        join, names = source.join, {label: source.join.column or label for label in source.labels}
        may_be_presence = len(names) == 1 and not join.column and join.default is not None
        advice = " `column` names the label's. With a `default`, a record's presence can be the label." * (
            len(names) == 1
        )
        found = {}
        if join.value is None and not (may_be_presence and not fields.get(source.name)):
            found = {label: fields.require(name, "column", advice) for label, name in names.items()}
        if fields and not found and join.value is None and (isinstance(join.default, str) or join.default == 1):
            raise InputError(
                f"{source.section}: the labels have no column {source.name!r}, so a record's presence is the label 1, "
                f"which does not go with the `default` {join.default!r}. Set `column`, or `value`."
            )
        is_text = isinstance(join.default, str) or isinstance(join.value, str)
        types = {
            label: "string"
            if is_text or label in with_classes or (fields and label in found and found[label].dtype == "string")
            else "float64"
            for label in names
        }
        values = {
            label: Column(each.name, types[label], form="id" if types[label] == "string" else None)
            for label, each in found.items()
        }
        keying = join.keying("labels")
        return cls(fields.keys(keying), fields.time(keying), values, 1 if join.value is None else join.value, types)

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.keys, self.time, *self.values.values())

    @property
    def origin(self) -> str:
        """What the label is, for a message."""
        return (
            f"read from {listing([each.name for each in self.values.values()])}"
            if self.values
            else "a record's presence"
        )

    def split(self, rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, dict[str, pa.Array]]:
        """Takes rows of `columns`, and gives their keys, their times and each label's values."""
        count = len(self.keys)
        values = dict(zip(self.values, rows.columns[count + 1 :], strict=True)) or {
            label: pa.repeat(as_value(self.presence, element_type(dtype)), len(rows))
            for label, dtype in self.types.items()
        }
        return fingerprints(rows.columns[:count]), milliseconds(rows.column(count)), values
