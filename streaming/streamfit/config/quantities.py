"""Durations and sizes as people write them."""

from __future__ import annotations

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPELLINGS = {
    "ms": "ms|millis(?:econds?)?",
    "s": "s|secs?|seconds?",
    "m": "m|mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "d|days?",
}
_TERM = re.compile(
    r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:"
    + "|".join(f"(?P<{unit}>{words})" for unit, words in _SPELLINGS.items())
    + r")(?![a-z])\s*"
)
_LONGEST = 3650 * 86400


def parse_duration(value: Any) -> float:
    """Seconds, from a number of them, a timedelta, or text such as "1h30m"."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and value.strip() and not _TERM.sub("", value.lower()):
        terms = _TERM.finditer(value.lower())
        value = sum(float(term[1]) * _SECONDS[str(term.lastgroup)] for term in terms)
    if type(value) not in (int, float) or not 0 <= value <= _LONGEST:
        raise ValueError(f'{value!r} is not a duration, such as "500ms", "30s", "10m", "24h" or "7d"')
    return float(value)


def _positive(value: Any) -> float:
    if not (seconds := parse_duration(value)):
        raise ValueError("must be longer than zero")
    return seconds


def _positive_or_never(value: Any) -> float | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "never"):
        return None
    try:
        return _positive(value)
    except ValueError as error:
        raise ValueError(f'{error}, or else "never"') from None


def parse_size(value: Any) -> int:
    """Bytes. As in Spark, "512m", "512MB" and "512MiB" are the same."""
    if type(value) is int and value >= 0:
        return value
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(?:i?b)?|b)\s*", str(value).lower())
    if not match:
        raise ValueError(f'{value!r} is not a size, such as "512MB" or "2GB"')
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def spell_duration(seconds: float) -> str:
    for unit in ("d", "h", "m"):
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.3g}{unit}"
    return f"{seconds:.3g}s"


Interval = Annotated[float, BeforeValidator(parse_duration)]
Deadline = Annotated[float, BeforeValidator(_positive)]
OptionalDeadline = Annotated[float | None, BeforeValidator(_positive_or_never)]
Size = Annotated[int, BeforeValidator(parse_size)]
