"""The loose columns that a sample of records suggests."""

from __future__ import annotations

import datetime as dt
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from .arrays import is_list, plain
from .checks.batches import batch_leaves
from .checks.numerals import POINT, Notation, Reading, respell
from .checks.objects import SEQUENCES, flatten, leaves
from .checks.vectors import is_ml_vector, unpack
from .contract import Column
from .names import fold, parents_of
from .rejects import Faults, printable

SAMPLE_RECORDS = 1000
_SAMPLE_ELEMENTS = 20_000
_LEADING_ZERO = re.compile(r"\s*[+-]?0[0-9]+\s*")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_KINDS: list[tuple[Any, str]] = [
    (bool | np.bool_, "bool"),
    (float | np.floating | Decimal, "float64"),
    (bytes | bytearray, "binary"),
    (dt.datetime | np.datetime64, "timestamp"),
    (dt.date, "date"),
]


def infer_batch(batch: pa.RecordBatch) -> list[Column]:
    """The columns of typed data. Fields that no column can hold, such as lists of records, are left out."""
    columns = {}
    for name, array in batch_leaves(batch.slice(0, SAMPLE_RECORDS)):
        array = plain(array)
        if is_ml_vector(array.type):
            sizes = [each["size"] or len(each["values"] or ()) for each in array.to_pylist() if each]
            columns[name] = Column(name, "float64", (_commonest(sizes),), loose=True)
        elif is_list(array.type):
            faults = Faults(np.arange(len(array)), lambda _: "")
            vectors = unpack(array, Column(name, "string", (1,), loose=True), faults, 0)
            if dtype := _arrow_dtype(vectors.elements.type):
                columns[name] = Column(name, dtype, (_commonest(vectors.lengths.tolist()),), loose=True)
        elif dtype := _arrow_dtype(array.type):
            columns[name] = Column(name, _widen(dtype), loose=True)
    return list(columns.values())


def infer_objects(records: Sequence[Mapping[str, Any]]) -> list[Column]:
    """The columns of Python records, in the order in which they first appear."""
    fields: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for record in map(leaves, records[:SAMPLE_RECORDS]):
        for key, value in record.items():
            # Records that spell a name differently mean one field, unless they have both spellings.
            name = spellings.setdefault(fold(str(key)), str(key))
            values = fields.setdefault(str(key) if name in record else name, [])
            if value is not None:
                values.append(value)
    parents = parents_of(fields)
    columns = (_from_values(name, values) for name, values in fields.items() if values or name not in parents)
    return [column for column in columns if column and column.name == printable(column.name)]


def text_dtype(values: Iterable[str], notation: Notation = POINT) -> str:
    """The type of a column of text."""
    votes: Counter[str] = Counter()
    for text, count in Counter(values).items():
        spelled = respell(text, notation)
        if spelled is Reading.MISSING:
            continue
        if spelled is Reading.INVALID:
            votes["string"] += count
        elif text.strip().lower() in ("true", "false"):
            votes["bool"] += count
        elif _LEADING_ZERO.fullmatch(text):
            votes["code"] += count
        elif isinstance(spelled, str) and _WHOLE.fullmatch(spelled):
            votes["int64" if len(spelled) < 30 and -(2**63) <= int(spelled) < 2**63 else "code"] += count
        else:
            votes["float64"] += count
    return _elect(votes)


def _elect(votes: Counter[str]) -> str:
    """The type of most values. Zip codes and long ids lose digits as numbers, so a share of them suffices."""
    numbers = votes["int64"] + votes["float64"] + votes["bool"]
    codes = votes.pop("code", 0)
    if codes and codes * 50 >= numbers and not votes["float64"]:
        return "string"
    if numbers * 2 > votes.total():
        return "float64" if votes["float64"] else "int64" if votes["int64"] else "bool"
    others = [kind for kind, _ in votes.most_common() if kind not in ("int64", "float64", "bool")]
    return others[0] if others and votes[others[0]] else "string"


def _from_values(name: str, values: list[Any]) -> Column | None:
    lists = [value for value in values if isinstance(value, SEQUENCES) and getattr(value, "ndim", True)]
    if len(lists) * 2 <= len(values):
        dtype = _object_dtype(values)
        return Column(name, dtype, loose=True) if dtype else None
    vectors = [flatten(value)[0] for value in lists]
    types = {each.dtype.name for each in vectors if isinstance(each, np.ndarray) and each.dtype.kind in "biuf"}
    if len(types) == 1:
        dtype = types.pop()
    else:
        dtype = _object_dtype(list(islice(chain.from_iterable(vectors), _SAMPLE_ELEMENTS)))
        dtype = "float64" if dtype == "int64" else dtype
    return Column(name, dtype, (_commonest(map(len, vectors)),), loose=True) if dtype else None


def _object_dtype(values: list[Any]) -> str | None:
    votes = Counter(_kind(value) for value in values if value is not None)
    nested = votes.pop("nested", 0)
    return None if nested > votes.total() else _elect(votes)


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    for types, kind in _KINDS:
        if isinstance(value, types):
            return kind
    if isinstance(value, int | np.integer):
        return "int64" if -(2**63) <= int(value) < 2**63 else "code"
    return "nested" if isinstance(value, (Mapping, *SEQUENCES)) else "string"


def _arrow_dtype(kind: pa.DataType) -> str | None:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()).name
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale else "int64"
    if pa.types.is_timestamp(kind):
        return "timestamp"
    if pa.types.is_date(kind):
        return "date"
    return {pa.string(): "string", pa.null(): "string", pa.binary(): "binary"}.get(kind)


def _widen(dtype: str) -> str:
    return "int64" if "int" in dtype else "float64" if "float" in dtype else dtype


def _commonest(lengths: Iterable[int]) -> int:
    counts = Counter(length for length in lengths if length > 0)
    return counts.most_common(1)[0][0] if counts else 1
