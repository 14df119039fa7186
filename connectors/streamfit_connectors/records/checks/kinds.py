"""The narrowest types that hold a column's values, which tell how an inferred type would have to widen."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import bytes_of, flags
from ..contract import Column
from .numerals import Notation, Reading, respell

CODE = "code"
"""The kind of digits that a number would not keep whole: those with a leading zero, or too many of them."""
_LEADING_ZERO = re.compile(r"\s*[+-]?0[0-9]+\s*")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_LOSES_DIGITS = {"int64": r"^0[0-9]+$", "float64": r"^(?:0[0-9]+|[0-9]{16,})$"}
_VALUES_JUDGED = 1000


def text_kind(text: str, notation: Notation) -> str | None:
    """The narrowest type for one value that is written as text, or `CODE`. None if it stands for a missing value."""
    spelled = respell(text, notation)
    if spelled is Reading.MISSING:
        return None
    if spelled is Reading.INVALID:
        return "string"
    if text.strip().lower() in ("true", "false"):
        return "bool"
    if _LEADING_ZERO.fullmatch(text):
        return CODE
    if isinstance(spelled, str) and _WHOLE.fullmatch(spelled):
        return "int64" if len(spelled) < 30 and -(2**63) <= int(spelled) < 2**63 else CODE
    return "float64"


def arrow_kind(kind: pa.DataType) -> str | None:
    """The loose type for an Arrow type, or None if there is none."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()).name
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale else "int64"
    if pa.types.is_timestamp(kind):
        return "timestamp"
    if pa.types.is_date(kind):
        return "date"
    return {pa.string(): "string", pa.null(): "string", pa.binary(): "binary"}.get(kind)


def widest(dtype: str) -> str:
    """The 64-bit type of a number's family."""
    return "int64" if "int" in dtype else "float64" if "float" in dtype else dtype


def _suspects(texts: pa.Array) -> pa.Array:
    """The few values that `_LOSES_DIGITS` might match. Trying it on all would take longer than reading them."""
    data, offsets = bytes_of(texts)
    lengths = np.diff(offsets)
    chosen, starts = lengths >= 16, offsets[:-1][lengths > 1]
    chosen[lengths > 1] |= (data[starts] == ord("0")) & (data[starts + 1] >= ord("0"))
    return texts.filter(chosen)


def other_types(column: Column, values: pa.Array, refused: np.ndarray, notation: Notation) -> list[Column]:
    """The loose column again with each type that would hold some of `values` where its own refuses or alters them."""
    kinds: set[str | None] = set()
    if values.type == pa.string():
        texts = values.view(pa.binary())
        for text in texts.filter(refused).unique()[:_VALUES_JUDGED].drop_null().to_pylist():
            kind = text_kind(text.decode(errors="replace"), notation)
            kinds.add("string" if kind == CODE else kind)
        if (pattern := _LOSES_DIGITS.get(column.dtype)) and flags(
            pc.match_substring_regex(_suspects(texts), pattern)
        ).any():
            kinds.add(CODE)
    elif refused.any() or (column.dtype == "date" and pa.types.is_timestamp(values.type)):
        kinds.add(widest(arrow_kind(values.type) or column.dtype))
    return [replace(column, dtype=kind) for kind in sorted(filter(None, kinds - {column.dtype}))]
