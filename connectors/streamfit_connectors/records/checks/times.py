"""ISO 8601 text to dates and timestamps."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

_OFFSET_SECONDS = re.compile(rb"(.*T.*([+-])[0-9]{2}:[0-9]{2}):([0-9]{2})")
_PAST_9999 = b"+10000-01-01T"
_SECONDS_A_DAY = 86_400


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
