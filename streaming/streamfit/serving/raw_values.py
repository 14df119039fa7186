"""Converts a request's values inside a SavedModel, as the decoders convert a record's for training."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa
import tensorflow as tf

from streamfit.learning import Tensor
from streamfit_connectors.records.checks.numerals import PLAIN
from streamfit_connectors.records.checks.scalars import check
from streamfit_connectors.records.checks.times import iso_rewrites
from streamfit_connectors.records.contract import Column

_ISO_8601 = (
    r"^(\d{4})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"(?:[T ]([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-5]\d(?:\.\d+)?))?)?(?:Z|([+-])(\d\d)(?::?(\d\d))?(?::\d\d)?)?)?$"
)


def stand_in(column: Column) -> np.ndarray | None:
    """The value that the decoders give a missing one, or the elements of a whole list. None if they reject it."""
    fills = column.fill if isinstance(column.fill, tuple) else (column.fill,)
    checked = [check(pa.nulls(1), replace(column, fill=each)) for each in fills]
    if any(each.problems for each in checked):
        return None
    values = np.array(
        [each.values[0].as_py() for each in checked], object if column.dtype == "string" else column.dtype
    )
    return values if isinstance(column.fill, tuple) else values.reshape(())


def converted(values: Tensor, column: Column, dtype: str) -> Tensor:
    """Gives values of the source's type the model's, and a missing one its `fill`."""
    if values.dtype == tf.string and dtype != "string":
        values = _class_numbers(values, column.classes) if column.classes else _seconds(values, column.day_first)
    values = _texts(values) if dtype == "string" else tf.cast(values, dtype)
    fill = stand_in(column)
    if fill is None or fill.ndim or not (values.dtype.is_floating or column.form):
        return values
    # A list is padded with empty strings, which must stay so.
    if dtype == "string":
        return values if column.ragged else tf.where(values == "", fill.item(), values)
    is_missing = ~tf.math.is_finite(values) if column.fill_non_finite else tf.math.is_nan(values)
    return tf.where(is_missing, tf.cast(fill, dtype), values)


def _texts(values: Tensor) -> Tensor:
    if not values.dtype.is_floating:
        return values if values.dtype == tf.string else tf.strings.as_string(values)
    is_whole = (values == tf.floor(values)) & (tf.abs(values) < 2.0**63)
    whole = tf.strings.as_string(tf.cast(tf.where(is_whole, values, tf.zeros_like(values)), tf.int64))
    digits = 15 if values.dtype == tf.float64 else 6
    other = tf.where(tf.math.is_nan(values), "", tf.strings.as_string(values, precision=digits, shortest=True))
    return tf.where(is_whole, whole, other)


def _class_numbers(names: Tensor, classes: tuple[str, ...]) -> Tensor:
    matches = names[..., None] == tf.constant(classes)
    tf.debugging.assert_equal(tf.reduce_any(matches, -1), True, f"A value is not one of the classes {classes}.")
    return tf.argmax(matches, -1)


def _seconds(texts: Tensor, day_first: bool | None) -> Tensor:
    """Reads a time, in UTC if it has no zone, or a plain number. Any other text is a missing time."""
    texts = tf.strings.strip(texts)
    for pattern, replacement in iso_rewrites(day_first):
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    is_time, is_number = (tf.strings.regex_full_match(texts, each) for each in (_ISO_8601, PLAIN))
    spelled = tf.where(is_time, texts, "1970-01-01")
    spelled = tf.strings.regex_replace(spelled, _ISO_8601, r"\1,\2,\3,0\4,0\5,0\6,\71,0\8,0\9")
    parts = tf.io.decode_csv(spelled, [tf.zeros([], tf.float64)] * 9)
    year, month, day, hour, minute, second, sign, zone_hours, zone_minutes = parts
    # Years that begin in March have their leap day last, and their months' lengths follow one formula.
    year, month = tf.where(month > 2, year, year - 1), (month + 9) % 12
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    seconds = ((days * 24 + hour - sign * zone_hours) * 60 + minute - sign * zone_minutes) * 60 + second
    return tf.where(is_time, seconds, tf.strings.to_number(tf.where(is_number, texts, "nan"), tf.float64))
