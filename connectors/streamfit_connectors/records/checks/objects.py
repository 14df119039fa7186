"""Python records to Arrow arrays that the checks can judge, whatever mix of types they hold."""

from __future__ import annotations

import datetime as dt
from base64 import b64decode
from collections.abc import Mapping, Sequence
from copy import copy
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from ..arrays import is_numeric, offsets_of
from ..contract import Cause, Column
from ..names import Names, is_required, listing
from ..rejects import BadInput, Faults
from .pictures import JPEG, PNG
from .rows import show
from .vectors import dense_vector, shape_fits, unpack, wrong_shape

SEQUENCES = (list, tuple, np.ndarray)
_DEEPEST = 200
_NONE = type(None)
_DIRECT = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary()}
_SCALARS = {*_DIRECT, _NONE, list}


def leaves(record: Mapping[str, Any], depth: int = 0) -> Mapping[str, Any]:
    """A record with its nested fields under dotted names."""
    if set(map(type, record.values())) <= _SCALARS:
        return record
    flat = {}
    for key, value in record.items():
        if isinstance(value, Mapping) and value and depth < _DEEPEST:
            flat.update({f"{key}.{name}": leaf for name, leaf in leaves(value, depth + 1).items()})
        else:
            flat[key] = value
    return flat


def flatten(value: Any) -> tuple[Sequence[Any] | np.ndarray, tuple[int, ...] | None]:
    """The elements of nested lists, and their shape unless they are ragged."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.ravel(), value.shape
    elements = [value]
    shape: list[int] = []
    while len(shape) < _DEEPEST and any(issubclass(kind, SEQUENCES) for kind in set(map(type, elements))):
        elements = [each.tolist() if isinstance(each, np.ndarray) else each for each in elements]
        if len({len(each) if isinstance(each, SEQUENCES) else -1 for each in elements}) > 1:
            return [], None
        if isinstance(elements[0], SEQUENCES):
            shape.append(len(elements[0]))
            elements = list(chain.from_iterable(elements))
    return elements, tuple(shape)


class ObjectFields:
    """Looks up wanted columns in records, each of which may spell its names in its own way."""

    def __init__(self, records: Sequence[Mapping[str, Any]], faults: Faults, max_pixels: int, base64: bool) -> None:
        self._records = [leaves(record) for record in records]
        self._faults = faults
        self._max_pixels = max_pixels
        self._base64 = base64
        self._names: dict[tuple[str, ...], Names] = {}
        self._names_by_row: dict[int, Names] = {}

    def fetch(self, column: Column) -> pa.Array:
        if not column.lenient:
            return self._fetch(column)
        apart = copy(self)
        apart._faults = self._faults.ignored()
        return apart._fetch(column)

    def _fetch(self, column: Column) -> pa.Array:
        values = [record.get(column.name, ...) for record in self._records]
        kinds = set(map(type, values))
        if type(...) in kinds:
            values = [self._search(row, column) if each is ... else each for row, each in enumerate(values)]
            if is_required(column):
                absent = np.flatnonzero([each is ... for each in values])
                self._faults.add(absent, Cause.MISSING_VALUE, lambda row: self._why_absent(row, column))
            values = [None if each is ... else each for each in values]
            kinds = set(map(type, values))
        raw_vectors = is_numeric(column) and column.size > 1 and len(kinds - {_NONE}) > 1
        if raw_vectors or any(issubclass(kind, SEQUENCES) for kind in kinds):
            return self._lists(values, column)
        return self._scalars(values, np.arange(len(values)), column)

    def _search(self, row: int, column: Column) -> Any:
        record = self._records[row]
        if (names := self._names_by_row.get(row)) is None:
            if (keys := tuple(record)) not in self._names:
                self._names[keys] = Names(map(str, keys))
            names = self._names_by_row[row] = self._names[keys]
        matches = names.candidates(column.name)
        if len(matches) > 1:
            found = listing([names.found[match] for match in matches])
            self._faults.add_one(row, BadInput(Cause.BAD_VALUE, f"several fields match {column.name}: {found}"))
        return list(record.values())[matches[0]] if matches else self._ml_vector(row, column)

    def _ml_vector(self, row: int, column: Column) -> Any:
        """The values of a Spark ML vector, which JSON spreads over the fields of an object. Else `...`."""
        names, record = self._names_by_row[row], self._records[row]
        places = (names.index(f"{column.name}.{part}") for part in ("type", "size", "indices", "values"))
        kind, size, indices, values = (None if at is None else record.get(names.found[at]) for at in places)
        if kind not in (0, 1) or not isinstance(values, list):
            return ...
        if kind == 1:
            return values
        try:
            return dense_vector(size, indices, values, column)
        except BadInput as error:
            self._faults.add_one(row, error)
            return None

    def _why_absent(self, row: int, column: Column) -> str:
        return f"{column.name} is missing; found {listing(self._names_by_row[row].found) or 'no fields'}"

    def _lists(self, values: list[Any], column: Column) -> pa.Array:
        vectors = [self._vector(row, value, column) for row, value in enumerate(values)]
        lengths = np.array([len(vector) for vector in vectors], np.int64)
        present = [vector for vector in vectors if len(vector)]
        types = {vector.dtype if isinstance(vector, np.ndarray) else None for vector in present}
        if len(types) == 1 and (dtype := types.pop()) is not None and dtype.kind in "biuf" and dtype.isnative:
            elements = pa.array(np.concatenate(present))
        else:
            lists = (vector.tolist() if isinstance(vector, np.ndarray) else vector for vector in present)
            owners = np.repeat(np.arange(len(values)), lengths)
            elements = self._scalars(list(chain.from_iterable(lists)), owners, column)
        absent = pa.array([value is None for value in values], pa.bool_())
        return pa.ListArray.from_arrays(offsets_of(lengths), elements, mask=absent)

    def _vector(self, row: int, value: Any, column: Column) -> Sequence[Any] | np.ndarray:
        if value is None:
            return ()
        if isinstance(value, str | bytes | bytearray) and is_numeric(column) and column.size > 1:
            return self._unpack(row, value, column)
        elements, shape = flatten(value)
        if shape is None or not shape_fits(shape, column):
            self._faults.add_one(row, BadInput(Cause.WRONG_LENGTH, wrong_shape(column)))
        return elements

    def _unpack(self, row: int, value: str | bytes | bytearray, column: Column) -> Sequence[Any] | np.ndarray:
        """Read one row's text or bytes as a whole array of them would be read."""
        if isinstance(value, bytes) and not value.startswith((PNG, JPEG)):
            return np.frombuffer(value, np.uint8)
        one = pa.array([_spell(value, column)]).view(pa.string() if isinstance(value, str) else pa.binary())
        own = Faults(np.zeros(1, int), lambda _: "")
        elements = unpack(one, column, own, self._max_pixels).elements
        for reject in own.rejects():
            self._faults.add_one(row, BadInput(reject.cause, reject.reason))
        return elements.view(pa.binary()).to_pylist() if isinstance(value, str) else elements.to_numpy()

    def _scalars(self, values: list[Any], owners: np.ndarray, column: Column) -> pa.Array:
        if self._base64 and column.dtype == "binary":
            values = [self._from_base64(owner, value, column) for owner, value in zip(owners, values, strict=True)]
        kinds = set(map(type, values)) - {_NONE}
        if not kinds:
            return pa.nulls(len(values))
        if kinds == {int, float} and column.dtype.startswith("float") and not column.classes:
            kinds = {float}
        if len(kinds) == 1 and (kind := _DIRECT.get(kinds.pop())):
            try:
                return pa.array(values, kind)
            except (OverflowError, UnicodeError, pa.ArrowInvalid):
                pass
        # Text can hold any mix without loss, and the checks read it as they read CSV.
        texts: list[bytes | None] = []
        for owner, value in zip(owners, values, strict=True):
            try:
                texts.append(None if value is None else _spell(value, column))
            except BadInput as error:
                self._faults.add_one(owner, error)
                texts.append(None)
        return pa.array(texts, pa.binary()).view(pa.string())

    def _from_base64(self, row: int, value: Any, column: Column) -> Any:
        try:
            return b64decode(value, validate=True) if isinstance(value, str) else value
        except ValueError:
            reason = f'{column.name}: {show(value)} is not Base64; give text the type "string"'
            self._faults.add_one(row, BadInput(Cause.BAD_VALUE, reason))
            return None


def _spell(value: Any, column: Column) -> bytes:
    if isinstance(value, np.generic):
        value = value.astype("datetime64[us]").item() if isinstance(value, np.datetime64) else value.item()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str | UUID):
        return str(value).encode("utf-8", "surrogatepass")
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, dt.date | dt.time):
        return value.isoformat().encode()
    if isinstance(value, int) or (isinstance(value, Decimal) and value.as_tuple().exponent == 0):
        return str(Decimal(value)).encode()  # str() refuses very long integers.
    if isinstance(value, float | Decimal) and (is_numeric(column) or column.loose):
        return str(value).encode()
    if isinstance(value, float | Decimal) and column.form:
        return b"" if value != value else str(value).removesuffix(".0").encode()
    wanted = "a number" if is_numeric(column) else "text or a whole number"
    raise BadInput(Cause.BAD_VALUE, f"{column.name}: {show(value)} is not {wanted}")
