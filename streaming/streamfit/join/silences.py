"""Finds the spans in which events flowed and no label was ever written, as when their producer was down.

It goes by the records' times, so a backlog has the same silences as a live run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from streamfit.config.labels import JoinSettings
from streamfit.join.parts import TIME, Part, numbers
from streamfit.store.waiting import BEFORE_ALL, Silences

_SURPRISE = 20
"""Minus the log of the chance that a gap's events got none of the labels, had those come as before."""
_EVENTS_BEFORE_LABELS = 1000
"""Nothing says how rare labels are before the first, so it takes this many events."""


def advanced(
    known: Silences,
    join: JoinSettings,
    labels: Sequence[Part],
    events: Sequence[Part],
    events_read: int,
    clocks: tuple[float, float],
) -> tuple[Silences, float]:
    """Judges the gaps between labels up to the `clocks`, which have the events' first.

    It also returns the start of a gap that the events are still in, if that may yet prove to be a silence.
    """
    longest, now = min(1000 * join.max_silence, join.window_ms + join.tolerance_ms), min(clocks)
    if now == -math.inf:
        return known, math.inf
    last = min(known.last_ms, int(now))  # a clock may go back
    passed = _times_between(labels, last, now)
    coming = min((each.time_at(row) for each in labels if (row := each.count_before(now + 1)) < each.count), default=0)
    edges = np.concatenate([[last], passed, [coming] if now < coming <= clocks[1] else passed[:0]])
    spans = {rest for span in known.spans for rest in _still_empty(span, labels, longest)}
    undecided = math.inf
    for place in np.flatnonzero(np.diff(edges) > longest).tolist():
        first, past = edges[place : place + 2].tolist()
        later = _count_from(events, first + 1)
        if before := events_read - later:
            is_silence = (known.labels + place) * math.log1p((later - _count_from(events, past)) / before) >= _SURPRISE
        else:
            is_silence = later - _count_from(events, past - longest) >= _EVENTS_BEFORE_LABELS
        if is_silence:
            spans.add((first, past))
        elif past > now:
            undecided = first
    found = Silences(last_ms=int(edges[len(passed)]), labels=known.labels + len(passed), spans=tuple(sorted(spans)))
    return found, -math.inf if undecided == BEFORE_ALL else undecided


def is_silenced(known: Silences, times: np.ndarray) -> np.ndarray:
    found = np.zeros(len(times), bool)
    for first, past in known.spans:
        found |= (times > first) & (times < past)
    return found


def _still_empty(span: tuple[int, int], labels: Sequence[Part], longest: float) -> list[tuple[int, int]]:
    """A producer may send what it had held back after its newer labels."""
    edges = np.concatenate([span[:1], _times_between(labels, span[0], span[1] - 1), span[1:]])
    return [(int(edges[place]), int(edges[place + 1])) for place in np.flatnonzero(np.diff(edges) > longest)]


def _times_between(parts: Sequence[Part], after: float, last: float) -> np.ndarray:
    spans = ((each, each.count_before(after + 1), each.count_before(last + 1)) for each in parts)
    found = [numbers(each.rows(), TIME)[start:stop] for each, start, stop in spans if start < stop]
    return np.sort(np.concatenate([np.empty(0, np.int64), *found]))


def _count_from(parts: Sequence[Part], time: float) -> int:
    return sum(each.count - each.count_before(time) for each in parts)
