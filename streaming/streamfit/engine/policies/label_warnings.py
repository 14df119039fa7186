"""Says when events wait longer than intended, or are skipped for want of their labels."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime

from streamfit.config.labels import LabelSource
from streamfit.config.quantities import spell_duration
from streamfit.store.waiting import BEFORE_ALL, LabelState

_IN_SILENCE = {
    "wait": 'wait. They go on when labels do, or with on_silence = "skip" or "default".',
    "skip": "are skipped.",
    "default": "get the `default`.",
}


def label_warnings(source: LabelSource, before: LabelState, now: LabelState) -> Iterator[str]:
    """Of what one batch has changed."""
    if now.is_silent and not before.is_silent:
        last = f"for {spell_duration(now.silence_ms / 1000)} of the events' time" if now.count("read") else "yet"
        yield f"no label {source.name!r} has come {last}, so events {_IN_SILENCE[source.join.on_silence]}"
    for first, past in now.silences.spans:
        if not any(start <= first < stop for start, stop in before.silences.spans):
            since = "before" if first == BEFORE_ALL else f"between {_spell_time(first)} and"
            yield (
                f"no label {source.name!r} is dated {since} {_spell_time(past)}, so events that may have had theirs "
                "then are skipped, and not learned as the `default`. If such a gap is normal, raise `max_silence`."
            )
    if (stale := now.count("stale")).bit_length() > before.count("stale").bit_length():
        yield f"{stale:,} events so far came too late to find a label {source.name!r}, and were skipped."


def _spell_time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat()
