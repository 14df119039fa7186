"""Text to dates and timestamps."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

_OFFSET_SECONDS = re.compile(rb"(.*T.*([+-])[0-9]{2}:[0-9]{2}):([0-9]{2})")
_PLAINLY_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d[\d:.Z+-]*)?$"
_PAST_9999 = b"+10000-01-01T"
_SECONDS_A_DAY = 86_400


def iso_rewrites(day_first: bool | None) -> list[tuple[str, str]]:
    """RE2 patterns and their replacements, which turn the usual ways to write a time into ISO 8601."""
    year_last = (r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})($|[T ,])", r"\3-\2-\1\4" if day_first else r"\3-\1-\2\4")
    return [
        *([] if day_first is None else [year_last]),
        (r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)($|[T ,])", r"\1-0\2-0\3\4"),
        (r"^(\d{4})-0?(\d\d)-0?(\d\d),?($|[T ])", r"\1-\2-\3\4"),
        ("\u202f", " "),  # Java and browsers write this before AM and PM
        (r"^(.{10}) (\d):", r"\1 0\2:"),
        (r"(?i) 12(:[\d:.]+ ?[ap]m)$", r" 00\1"),
        (r"(?i)( (?:0\d|1[01]):[\d:.]+) ?am$", r"\1Z"),
        (r"(?i)( (?:0\d|1[01]):[\d:.]+) ?pm$", r"\1-12:00"),  # the zone adds the twelve hours
        (r"(:[\d.]+) (?:UTC|GMT)$", r"\1Z"),
        (r"(:[\d.]+) ([+-]\d\d(?::?\d\d)?)$", r"\1\2"),
    ]


def as_iso(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Applies `iso_rewrites`."""
    if pc.all(pc.match_substring_regex(data := texts.view(pa.binary()), _PLAINLY_ISO), min_count=0).as_py():
        return texts
    for pattern, replacement in iso_rewrites(day_first):
        data = pc.replace_substring_regex(data, pattern, replacement)
    return data.view(pa.string())


def read_times(texts: pa.Array, target: pa.DataType) -> pa.Array:
    """Null where a text is no time. One without a zone is taken as UTC."""
    if (times := _cast(texts, target)) is not None:
        return times
    if pa.types.is_timestamp(target):  # Go, Java and .NET write more digits than Spark keeps
        cut = pc.replace_substring_regex(texts.view(pa.binary()), r"(:[0-9]{2}\.[0-9]{6})[0-9]+", r"\1").view(
            pa.string()
        )
        if cut != texts:
            return read_times(cut, target)
    if len(texts) > 1:
        half = len(texts) // 2
        return pa.concat_arrays([read_times(texts[:half], target), read_times(texts[half:], target)])
    text, seconds = _respell(texts.view(pa.binary())[0].as_py())
    times = _cast(pa.array([text]).view(pa.string()), target) if pa.types.is_timestamp(target) else None
    return pa.array([None if times is None else times[0].value + seconds * 10**6], target)


def _cast(texts: pa.Array, target: pa.DataType) -> pa.Array | None:
    for kind in (target, pa.timestamp("us")):
        try:
            return texts.cast(kind).cast(target)
        except (pa.ArrowInvalid, UnicodeError):
            continue
    return None


def _respell(text: bytes) -> tuple[bytes, int]:
    """A time that Arrow can read in place of one that Spark writes, and the seconds by which it is earlier."""
    if text.startswith(_PAST_9999):  # The end of 9999, seen from a zone further east.
        return b"9999-12-31T" + text.removeprefix(_PAST_9999), _SECONDS_A_DAY
    if match := _OFFSET_SECONDS.fullmatch(text):  # A time before its zone had a standard offset.
        return match[1], -int(match[2] + match[3])
    return text, 0
