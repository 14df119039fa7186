"""Infers a feature's kind from what its column holds."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.features.profile import Profile
from streamfit.protocol.features import LARGEST, Feature, Kind
from streamfit_connectors.records.checks.kinds import text_kind
from streamfit_connectors.records.checks.numerals import MISSING_WORDS, POINT
from streamfit_connectors.records.checks.times import as_iso, read_times

_ID_WORDS = {"id", "ids", "key", "code", "codes", "zip", "sku", "no", "uuid", "guid", "ip", "hash", "uid"}
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "ts", "at", "epoch", "created", "updated", "unixtime"}
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s|;,/\u3040-\u30ff\u3400-\u9fff]+")
_DATE = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]")
_USUAL_DATE = re.compile(r"\d{4}-\d\d-\d\d|(19|20)\d\d([-/]|\.\d\d\.\d\d)|\d\d?\D\d\d?\D(19|20)\d\d")
"""A version number such as 15.1.2507 or 2024.3.2 is none."""
_AMOUNT = re.compile(r"-?[$€£¥] ?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*(?: ?[$€£¥%]| [^\W\d]{1,3})")
_EPOCH_SECONDS = (3e8, 4.2e9)
_TEXTS_READ = 5000
_ROWS_TO_SHOW_UNIQUE = 200
_LONGEST = {"text": 64, "ids": 128, "numbers": 1024}


class Choice(NamedTuple):
    """A feature, and why it is of its kind."""

    feature: Feature
    reason: str


def choose_kind(profile: Profile) -> Choice:
    column = profile.column

    def chosen(kind: Kind, reason: str, **keys: Any) -> Choice:
        return Choice(Feature(kind=kind, dtype=column.dtype, **keys), reason)

    if column.dtype == "binary" or not column.name:
        return chosen("ignore", "it holds bytes" if column.name else "it has no name")
    if column.dtype in ("date", "timestamp"):
        return (
            chosen("ignore", "it holds lists of times") if column.shape else chosen("time", f"it holds {column.dtype}s")
        )
    if column.shape:
        lengths = pc.list_value_length(profile.head).drop_null().to_numpy() if profile.pieces else np.zeros(0)
        is_whole = profile.is_numeric and profile.is_whole and "int" in column.dtype
        is_small = is_whole and bool(len(profile.values)) and np.abs(profile.values.to_numpy()).max() < 256
        kind, reason, keys = _of_lists(column.name, profile.lengths, lengths, profile.is_numeric, is_whole, is_small)
        return chosen(kind, reason, **keys)
    if not profile.present:
        return chosen("number" if profile.is_numeric else "id", "it has had no value yet")
    if profile.is_numeric:
        return chosen(*_of_numbers(profile))
    return _of_texts(profile)


def table_of_kinds(choices: Mapping[str, tuple[Feature | None, str]]) -> list[str]:
    """Lines that give each column's kind and the reason."""
    rows = [(name, feature.kind if feature else "ignore", reason) for name, (feature, reason) in choices.items()]
    width = min(max((len(name) for name in (*choices, "Column")), default=0), 40)
    return [
        f"  {name:<{width}}  {kind:<12}  {reason}" for name, kind, reason in [("Column", "Kind", "Why"), *rows] if rows
    ]


def _is_named(name: str, words: set[str]) -> bool:
    """Whether the name's last word is one of these, as in `user_id`, `userId` and `user.id`."""
    return any(word.lower() in words for word in _NAME_WORD.findall(name)[-1:])


def _is_unique(profile: Profile) -> bool:
    """A few repeats may be duplicate records."""
    values = profile.values
    return len(values) >= _ROWS_TO_SHOW_UNIQUE and len(values.unique()) >= 0.999 * len(values)


def _is_serial(values: np.ndarray) -> bool:
    """Whether unique numbers only rise or fall, or are so often neighbours that a quantity would have repeated."""
    is_monotonic = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
    return bool(is_monotonic or np.mean(np.diff(np.sort(values)) == 1) > 0.05)


def _of_numbers(profile: Profile) -> tuple[Kind, str]:
    name, values = profile.column.name, profile.values.to_numpy(zero_copy_only=False)
    if profile.column.dtype == "bool":
        return "number", "it is true or false"
    if len(values) and _is_named(name, _TIME_WORDS):
        low, high = _EPOCH_SECONDS
        if any(low * unit <= np.median(values) <= high * unit for unit in (1, 1e3, 1e6, 1e9)):
            return "time", "its name and its size are those of a time since 1970"
    if not profile.is_whole:
        return "number", "it has fractions"
    is_id = _is_named(name, _ID_WORDS)
    is_long = "int" in profile.column.dtype and len(values) > 0 and np.abs(np.median(values)) > LARGEST
    if _is_unique(profile):
        if is_id or is_long or _is_serial(values):
            return "ignore", "it numbers the records: hardly a value comes twice"
        return "number", "whole numbers that do not repeat"
    if is_id or is_long:
        return "id", "whole numbers, and " + ("named like an id" if is_id else "too long for a quantity")
    if profile.distinct == {0, 1}:
        return "number", "it is 0 or 1"
    return "number_or_id", "whole numbers, which may be either"


def _of_texts(profile: Profile) -> Choice:
    name, step = profile.column.name, max(len(profile.values) // _TEXTS_READ, 1)
    texts = [each for each in profile.values[::step].to_pylist() if each.strip().lower() not in MISSING_WORDS]

    def chosen(kind: Kind, reason: str, dtype: str = "string", **keys: Any) -> Choice:
        return Choice(Feature(kind=kind, dtype=dtype, **keys), reason)

    match _date_orders(texts):
        case [None, *_]:
            return chosen("time", "it holds times")
        case [day_first]:
            return chosen(
                "time", f"it holds times, with the {'day' if day_first else 'month'} first", day_first=day_first
            )
        case [_, _]:
            return chosen("text", 'day or month first? Before it trains, declare { kind = "time", day_first = ... }')
    kinds = Counter(text_kind(each, POINT) for each in texts)
    if kinds["float64"] and kinds["float64"] + kinds["int64"] >= 0.99 * len(texts) and not _is_named(name, _ID_WORDS):
        return chosen("number", "it holds numbers with fractions, written as text")
    if lists := _as_lists(texts):
        lengths, elements = np.array(list(map(len, lists))), [each for values in lists for each in values]
        is_numeric = bool(elements) and not any(isinstance(each, str) for each in elements)
        is_whole = is_numeric and all(isinstance(each, int) for each in elements)
        is_small = is_whole and max(map(abs, elements)) < 256
        kind, reason, keys = _of_lists(name, set(lengths), lengths, is_numeric, is_whole, is_small)
        return chosen(kind, reason, "int64" if is_whole else "float64" if is_numeric else "string", **keys)
    words, distinct = np.array([len(_WORD.findall(each)) for each in texts] or [0]), len(profile.values.unique())
    if texts and all(map(_AMOUNT.fullmatch, texts)):
        reason = f"amounts such as {texts[0]!r} are no numbers until a transform takes their unit off"
        return chosen("ignore" if _is_unique(profile) else "id", reason)
    if words.mean() >= (1.5 if distinct > 200 else 2.5):
        return chosen("text", f"{words.mean():.1f} words on average", max_length=_room(words, "text"))
    if _is_unique(profile):
        return chosen("ignore", "it names the records: hardly a value comes twice")
    return chosen(
        "id", f"{distinct:,} different value{'s' * (distinct != 1)} in the first {len(profile.head):,} records"
    )


def _date_orders(texts: list[str]) -> list[bool | None]:
    """The values of `day_first` under which every text is a time."""
    if not all(map(_DATE.match, texts)) or 2 * sum(bool(_USUAL_DATE.match(each)) for each in texts) <= len(texts):
        return []
    distinct, kind = pa.array(set(texts)), pa.timestamp("us", "UTC")
    return [
        day_first
        for day_first in (None, True, False)
        if not any(read_times(as_iso(each, day_first), kind).null_count for each in (distinct[:8], distinct))
    ]


def _as_lists(texts: list[str]) -> list[list[Any]] | None:
    """The lists, if every text is one in JSON, as in a CSV file."""
    with suppress(ValueError, RecursionError):
        if all(each.startswith("[") for each in texts):
            lists = list(map(json.loads, texts))
            if all(type(each) in (str, int, float) for values in lists for each in values):
                return lists
    return None


def _of_lists(
    name: str, all_lengths: set[int], lengths: np.ndarray, is_numeric: bool, is_whole: bool, is_small: bool
) -> tuple[Kind, str, dict[str, int]]:
    size = int(max(all_lengths)) if len(all_lengths) == 1 else 0
    if not is_numeric or (is_whole and (_is_named(name, _ID_WORDS) or not (size > 1 and is_small))):
        return "ids", f"lists of {'whole numbers' if is_numeric else 'strings'}", {"max_length": _room(lengths, "ids")}
    if size:
        return "vector", f"lists of {size} number{'s' * (size > 1)}", {"size": size}
    return "numbers", "lists of numbers that vary in length", {"max_length": _LONGEST["numbers"]}


def _room(lengths: np.ndarray, kind: str) -> int:
    """A power of two that holds nearly every list. Each place costs time, whether it is filled or not."""
    usual = int(np.quantile(lengths, 0.99, method="higher")) if len(lengths) else 0
    return min(max(1 << max(usual - 1, 0).bit_length(), 8 if len(lengths) >= 1000 else 32), _LONGEST[kind])
