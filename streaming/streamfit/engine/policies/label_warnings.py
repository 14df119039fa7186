"""Says when events wait longer than intended, or are skipped for want of their labels."""

from __future__ import annotations

from collections.abc import Iterator

from streamfit.config.labels import LabelSource
from streamfit.config.quantities import spell_duration
from streamfit.join.reading import spell_time
from streamfit.join.silences import harmed
from streamfit.store.waiting import BEFORE_ALL, LabelState

_FEWEST_UNMATCHED = 16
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
            since = "before" if first == BEFORE_ALL else f"between {spell_time(first)} and"
            ((start, _),) = harmed([(first, past)], source.join.wait_ms + source.join.tolerance_ms)
            which = "until then" if first == BEFORE_ALL else f"from {spell_time(start)} until then"
            enough = "never" if first == BEFORE_ALL else spell_duration((past - first) / 500)
            yield (
                f"no label {source.name!r} is dated {since} {spell_time(past)}. That is taken for an outage, so the "
                f"events {which} are skipped, and not learned as the `default`. If such a gap is normal, set "
                f'`max_silence = "{enough}"`.'
            )
    unmatched, matched = now.count("unmatched"), now.count("matched")
    if unmatched >= max(matched, _FEWEST_UNMATCHED) and _has_doubled("unmatched", before, now):
        yield (
            f"{unmatched:,} labels {source.name!r} have found no event, and {matched:,} have found one. Check that "
            "both sides spell the `key` alike, and that their times are in the same zone: `streamfit check` shows both."
        )
    if _has_doubled("stale", before, now):
        yield f"events that come too late to find a label {source.name!r} are skipped: {now.count('stale'):,} so far."


def _has_doubled(count: str, before: LabelState, now: LabelState) -> bool:
    return now.count(count).bit_length() > before.count(count).bit_length()
