"""Which single values fit a column's type, and what they become."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import bytes_of, element_type, flags, nulls, plain
from ..contract import UNKNOWN, Cause, Column
from ..names import Names, listing
from .numerals import MISSING_WORDS, PLAIN, POINT, Notation, Reading, read_numbers, respell
from .times import as_iso, read_times

EXACT_IN_FLOAT = 2.0**53
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896  # What Python's dates can hold, counted from 1970.
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_YEAR_1980, _YEAR_2100 = 315_532_800, 4_102_444_800  # A wider span would take in dates such as 202601311200.


@dataclass
class Checked:
    """Converted values. Those that a problem's mask covers are arbitrary."""

    values: pa.Array
    missing: np.ndarray | None = None
    problems: list[tuple[np.ndarray, Cause, str]] = field(default_factory=list)

    def refuse(self, mask: np.ndarray, why: str) -> None:
        if mask.any():
            self.problems.append((mask, Cause.BAD_VALUE, why))


def check(array: pa.Array, column: Column, notation: Notation = POINT) -> Checked:
    """Convert a flat array to the column's element type."""
    array = plain(array)
    if column.classes:
        checked = _to_classes(array, column)
    elif column.form == "time":
        checked = _to_seconds(array, column, notation)
    elif column.form:
        checked = _to_ids(array, is_number=column.form == "numeric id")
    elif column.dtype in ("string", "binary"):
        checked = _to_text(array, column.dtype, column.loose)
    elif column.dtype in ("date", "timestamp"):
        checked = _to_times(array, column)
    else:
        checked = _to_numbers(array, column, notation)
    if checked.missing is not None and checked.missing.any():
        _settle_missing(checked, checked.missing, column)
    return checked


def _settle_missing(checked: Checked, missing: np.ndarray, column: Column) -> None:
    kind = element_type(column.dtype)
    stand_in, why = (pa.scalar(None, kind) if column.loose else None), ""
    if column.fill == UNKNOWN and pa.types.is_floating(kind) and not column.classes:
        stand_in = pa.scalar(np.nan, kind)
    elif column.fill == "" and kind == pa.string():
        stand_in = pa.scalar("")
    elif column.fill is not None:
        classes = column.classes if isinstance(column.fill, str | bool) else ()
        fill = check(pa.array([column.fill]), replace(column, fill=None, classes=classes))
        stand_in = None if fill.problems else fill.values.cast(kind)[0]
        why = f", and its fill {column.fill!r} does not fit"
    if stand_in is None:
        checked.problems.insert(0, (missing, Cause.MISSING_VALUE, why))
    else:
        checked.values = pc.if_else(missing, stand_in, checked.values.cast(kind))


def _wrong_type(array: pa.Array, dtype: str, wanted: str) -> Checked:
    checked = Checked(pa.nulls(len(array), element_type(dtype)), missing := nulls(array))
    checked.refuse(~missing, f"is not {wanted}")
    return checked


def _to_numbers(array: pa.Array, column: Column, notation: Notation) -> Checked:
    kind, target = array.type, np.dtype(column.dtype)
    checked = Checked(array)
    text = None
    if pa.types.is_decimal(kind) or kind in (pa.string(), pa.binary()):
        text = array.cast(pa.string()) if pa.types.is_decimal(kind) else array.view(pa.string())
        numbers, readings = read_numbers(text, notation)
        if readings.any():
            checked.missing = readings == Reading.MISSING
            checked.refuse(readings == Reading.INVALID, "is not a number")
            checked.refuse(readings == Reading.AMBIGUOUS, 'is ambiguous; set `decimal` to "." or ","')
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        array = array.cast(pa.uint8()) if pa.types.is_boolean(kind) else array
        array = array.cast(pa.float32()) if pa.types.is_float16(kind) else array
        checked.missing = nulls(array) if array.null_count else None
        numbers = (array.fill_null(0) if array.null_count else array).to_numpy()
    else:
        return _wrong_type(array, column.dtype, "a number")

    if column.loose and numbers.dtype.kind == "f" and target.kind != "f":
        unknown = np.isnan(numbers)  # A whole-number type has only null to say this with.
        checked.missing = unknown if checked.missing is None else checked.missing | unknown
        numbers = np.where(unknown, 0, numbers)
    if column.fill_non_finite and column.fill is not None and numbers.dtype.kind == "f":
        unknown = ~(np.abs(numbers) <= np.finfo(target if target.kind == "f" else numbers.dtype).max)
        checked.missing = unknown if checked.missing is None else checked.missing | unknown
        numbers = np.where(unknown, 0, numbers)
    with np.errstate(all="ignore"):
        values, fits = _narrow(numbers, target, column, checked)
    if text is not None and target.kind in "iu" and target.itemsize == 8:
        _reread_large(text, notation, numbers, values, fits)
    if not fits.all():
        checked.refuse(~fits, f"does not fit {column.dtype}")
    if column.bounds:
        low, high = column.bounds
        outside = (values < low) | (values > high)
        if values.dtype.kind == "f":
            outside |= (values != numbers) | (values != np.floor(values))
        if checked.missing is not None:
            outside &= ~checked.missing
        checked.refuse(outside, f"is not a whole number from {low} to {high}")
    checked.values = pa.array(values)
    return checked


def _narrow(numbers: np.ndarray, target: np.dtype, column: Column, checked: Checked) -> tuple[np.ndarray, np.ndarray]:
    """Numbers in the target type or a smaller one, and which of them it can hold."""
    if numbers.dtype.kind == "f" and not column.loose:
        checked.refuse(~np.isfinite(numbers), "is not finite")
    if numbers.dtype == target or (np.can_cast(numbers.dtype, target) and numbers.itemsize < target.itemsize):
        return (numbers.astype(target, copy=False) if column.loose else numbers), np.ones(1, bool)
    values = numbers.astype(target)
    if target.kind == "f":
        return values, np.isfinite(values) | ~np.isfinite(numbers)
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    if numbers.dtype.kind == "f":
        return values, (numbers >= float(low)) & (numbers < float(high + 1)) & (numbers == np.floor(numbers))
    own = np.iinfo(numbers.dtype)
    return values, (numbers >= max(low, own.min)) & (numbers <= min(high, own.max))


def _reread_large(
    text: pa.Array, notation: Notation, numbers: np.ndarray, values: np.ndarray, fits: np.ndarray
) -> None:
    """Give whole numbers that float64 has rounded their exact values."""
    large = np.flatnonzero((np.abs(numbers) >= EXACT_IN_FLOAT) & (np.abs(numbers) <= 2.0**64))
    if not len(large):
        return
    limits = np.iinfo(values.dtype)
    for index, written in zip(large, text.take(large).to_pylist(), strict=True):
        exact = Decimal(respell(written, notation))
        fits[index] = exact == int(exact) and limits.min <= exact <= limits.max
        values[index] = int(exact) if fits[index] else 0


def _to_text(array: pa.Array, dtype: str, takes_fractions: bool = False) -> Checked:
    kind = array.type
    whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)
    fraction = takes_fractions and (pa.types.is_floating(kind) or pa.types.is_decimal(kind))
    if whole or fraction or pa.types.is_boolean(kind) or pa.types.is_date(kind):
        array = array.cast(pa.string())
    elif kind not in (pa.string(), pa.binary()):
        return _wrong_type(array, dtype, "text or a whole number")
    checked = Checked(array.view(element_type(dtype)), nulls(array) if array.null_count else None)
    if dtype == "string" and bytes_of(array)[0].max(initial=0) > 127:
        try:
            checked.values.validate(full=True)
        except pa.ArrowInvalid:
            broken = np.array([not _is_utf8(each) for each in array.view(pa.binary()).to_pylist()])
            checked.values = pc.if_else(broken, "", checked.values)
            checked.refuse(broken, 'is not valid UTF-8; for CSV or JSON set `encoding`, such as "windows-1252"')
    return checked


def _to_ids(array: pa.Array, is_number: bool) -> Checked:
    """pandas writes whole numbers as floats in any file in which one of them is missing."""
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64())
        numbers = array.to_numpy(zero_copy_only=False)
        is_whole = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
        digits = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=np.isnan(numbers)).cast(pa.string())
        is_other = ~is_whole & ~np.isnan(numbers)
        return _to_text(pc.if_else(is_other, array.cast(pa.string()), digits) if is_other.any() else digits, "string")
    is_number = pa.types.is_decimal(array.type) or (is_number and array.type == pa.string())
    checked = _to_text(array.cast(pa.string()) if pa.types.is_timestamp(array.type) else array, "string", True)
    if is_number and not pc.all(pc.ascii_is_decimal(checked.values)).as_py():
        checked.values = pc.replace_substring_regex(checked.values, r"^(-?[0-9]+)\.0*$", r"\1")
        checked.missing = _is_missing(checked.values)
    return checked


def _is_missing(texts: pa.Array) -> np.ndarray:
    return nulls(texts) | flags(pc.is_in(pc.ascii_lower(texts), pa.array([*MISSING_WORDS, "nan", "nat"])))


def _to_seconds(array: pa.Array, column: Column, notation: Notation) -> Checked:
    if array.type in (pa.string(), pa.binary()):
        array = array.view(pa.string())
        array = pc.if_else(_is_missing(array), pa.scalar(None, pa.string()), array)
        is_number = flags(pc.match_substring_regex(array.view(pa.binary()), f"^(?:{PLAIN})$"))
    elif pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        is_number = np.zeros(len(array), bool)
    else:
        checked = _to_numbers(array, column, notation)
        if column.time_unit and not checked.values.null_count:
            is_number = np.ones(len(array), bool) if checked.missing is None else ~checked.missing
            checked.values = pa.array(_in_seconds(checked.values.to_numpy().astype(float), is_number, column, checked))
        return checked
    checked = _to_times(pc.if_else(is_number, pa.scalar(None, array.type), array), column)
    seconds = checked.values.view(pa.int64()).fill_null(0).to_numpy() / 1e6
    if is_number.any():
        seconds[is_number] = array.filter(is_number).cast(pa.float64()).to_numpy()
        seconds = _in_seconds(seconds, is_number, column, checked) if column.time_unit else seconds
    return Checked(pa.array(seconds), nulls(array), checked.problems)


def _in_seconds(values: np.ndarray, is_number: np.ndarray, column: Column, checked: Checked) -> np.ndarray:
    """Converts those of the values that are counts since 1970."""
    scales = np.full(len(values), _PER_SECOND.get(str(column.time_unit), np.nan))
    for scale in _PER_SECOND.values() if column.time_unit == "auto" else ():
        scales[(values >= _YEAR_1980 * scale) & (values < _YEAR_2100 * scale)] = scale
    checked.refuse(
        is_number & np.isnan(scales),
        "is ambiguous: as seconds, milliseconds or finer units since 1970, it is no time from 1980 to 2099. Set "
        "`time_unit`, or write it as 2026-01-31 or 2026-01-31T12:00:00Z",
    )
    seconds = np.where(is_number, values / scales, values)
    is_far = (seconds < _FIRST_DAY * 86_400) | (seconds > _LAST_DAY * 86_400)
    checked.refuse(is_number & is_far, f"is outside the years 1 to 9999, as its `time_unit` is {column.time_unit}")
    return seconds


def _is_utf8(value: bytes | None) -> bool:
    try:
        (value or b"").decode()
    except UnicodeDecodeError:
        return False
    return True


def _to_classes(array: pa.Array, column: Column) -> Checked:
    are_numbers = all(each.removeprefix("-").isdecimal() for each in column.classes)
    checked = _to_ids(array, is_number=True) if are_numbers else _to_text(array, "string")
    found = checked.values.fill_null("").dictionary_encode()
    classes = Names(column.classes)
    matches = [classes.index(name) for name in found.dictionary.to_pylist()]
    indexes = np.array([-1 if match is None else match for match in matches], int)[found.indices.to_numpy()]
    checked.refuse(
        (indexes < 0) & ~(nulls(array) if checked.missing is None else checked.missing),
        f"is not one of the classes {listing(column.classes)}",
    )
    numbers = check(pa.array(np.maximum(indexes, 0)), Column(column.name, column.dtype, loose=column.loose))
    return Checked(numbers.values, checked.missing, checked.problems + numbers.problems)


def _to_times(array: pa.Array, column: Column) -> Checked:
    is_feature = column.form == "time"
    dtype = "timestamp" if is_feature else column.dtype
    target = element_type(dtype)
    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        # Spark keeps microseconds, so finer times lose the rest.
        checked = Checked(array.cast(target, safe=False), nulls(array))
        ticks = checked.values.view(pa.int32() if dtype == "date" else pa.int64()).fill_null(0).to_numpy()
        days = ticks if dtype == "date" else ticks // 86_400_000_000
        slack = dtype == "timestamp"  # The last second of 9999 in New York is a year later in UTC.
        checked.refuse((days < _FIRST_DAY - slack) | (days > _LAST_DAY + slack), "is outside the years 1 to 9999")
        return checked
    if array.type != pa.string():
        return _wrong_type(array, dtype, f"a {dtype}")
    found = array.dictionary_encode()
    texts = as_iso(found.dictionary, column.day_first) if is_feature else found.dictionary
    checked = Checked(read_times(texts, target).take(found.indices), nulls(array))
    whose = "" if column.time_unit else "the feature's "
    advice = f" (if the year is last, set {whose}`day_first`)" * (is_feature and column.day_first is None)
    checked.refuse(
        flags(checked.values.is_null()) & ~nulls(array), f"is not an ISO 8601 {dtype} of the years 1 to 9999{advice}"
    )
    return checked
