"""Finds the spans in which events flowed and no label was ever written, as when their producer was down.

It goes by the records' times, so a backlog has the same silences as a live run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamfit.config.labels import JoinSettings
from streamfit.join.parts import TIME, Part, numbers
from streamfit.store.waiting import BEFORE_ALL, Silences, Span

_SURPRISE = 20
"""Minus the log of the chance that a gap's events got none of the labels, had those come as before."""
_EVENTS_BEFORE_LABELS = 1000
"""Nothing says how rare labels are before the first, so it takes this many events."""
_WIDER = 3
"""Times the events of any normal gap so far. Real labels come in bursts, which chance alone would not explain."""
_DAY = 86_400_000
_PERIODS = (_DAY, 7 * _DAY)
_LEAD = 9
"""Times a silence's length. It has at most a tenth of an earlier event's labels, if longer delays are rarer."""


class Seen(NamedTuple):
    """One stream as far as it has been read."""

    parts: Sequence[Part]
    total: int
    """With the rows that the parts no longer have."""
    clock: float

    def count_before(self, time: float) -> int:
        return self.total - sum(each.count - each.count_before(time) for each in self.parts)

    def times_between(self, after: float, last: float) -> np.ndarray:
        spans = ((each, each.count_before(after + 1), each.count_before(last + 1)) for each in self.parts)
        found = [numbers(each.rows(), TIME)[start:stop] for each, start, stop in spans if start < stop]
        return np.unique(np.concatenate([np.empty(0, np.int64), *found]))

    def around(self, time: float) -> tuple[list[int], list[int]]:
        """Each part's last time up to that one, and its first after it."""
        rows = [(each, each.count_before(time + 1)) for each in self.parts]
        before = [each.last if row == each.count else each.time_at(row - 1) for each, row in rows if row]
        return before, [each.time_at(row) for each, row in rows if row < each.count]


def advanced(
    known: Silences, join: JoinSettings, events: Seen, labels: Seen, forgotten: int | None, earliest: float
) -> tuple[Silences, float]:
    """Judges the gaps between labels up to both clocks, and again from `earliest` if new events are that old.

    It also returns the start of a gap that the events are still in, if that may yet prove to be a silence.
    """
    longest, now = join.max_silence_ms, min(events.clock, labels.clock)
    if now == -math.inf:
        return known, math.inf
    since = min(known.judged_ms, earliest, now)
    start = max([*labels.around(since)[0], BEFORE_ALL if forgotten is None else forgotten])
    coming = sorted(each for each in labels.around(now)[1] if each <= labels.clock)[:1]
    spans = {rest for span in known.spans for rest in _gaps(span, labels.times_between(*span), longest)}
    pauses, widest, undecided = set(known.pauses), known.widest, math.inf
    for first, past in _gaps([start, *coming], labels.times_between(start, now), longest):
        width = events.count_before(past) - events.count_before(first + 1)
        is_usual = not join.has_max_silence and (width <= _WIDER * widest or _is_habit(first, past, pauses))
        if not is_usual and _is_surprising(first, past, events, labels, longest):
            spans.add((first, past))
            pauses.add((first, past))
        elif past > now:
            undecided = -math.inf if first == BEFORE_ALL else first
        elif first > BEFORE_ALL:
            widest = max(widest, width)
    recent = sorted(each for each in pauses if each[0] > BEFORE_ALL and each[1] > now - max(_PERIODS) - _DAY)
    update = {"judged_ms": int(now), "spans": tuple(sorted(spans)), "pauses": tuple(recent), "widest": widest}
    return known.model_copy(update=update), undecided


def harmed(spans: Iterable[Span], age: int) -> list[Span]:
    """The times of the events whose labels of up to that age may have been lost in those silences."""
    return [(first - min(age, _LEAD * (past - first)) - 1, past) for first, past in spans]


def is_within(spans: Iterable[tuple[float, float]], times: np.ndarray) -> np.ndarray:
    """Neither end belongs to a span."""
    found = np.zeros(len(times), bool)
    for first, past in spans:
        found |= (times > first) & (times < past)
    return found


def united(spans: Iterable[Span]) -> tuple[Span, ...]:
    found: list[Span] = []
    for first, past in sorted(each for each in spans if each[0] < each[1]):
        if found and first < found[-1][1]:
            found[-1] = (found[-1][0], max(past, found[-1][1]))
        else:
            found.append((first, past))
    return tuple(found)


def _gaps(ends: Sequence[int], times: np.ndarray, longest: float) -> list[Span]:
    edges = np.union1d(ends, times)
    return [(int(edges[place]), int(edges[place + 1])) for place in np.flatnonzero(np.diff(edges) > longest)]


def _is_surprising(first: int, past: int, events: Seen, labels: Seen, longest: float) -> bool:
    if not (before := events.count_before(first + 1)):
        return events.count_before(past - longest) >= _EVENTS_BEFORE_LABELS
    return labels.count_before(first + 1) * math.log(events.count_before(past) / before) >= _SURPRISE


def _is_habit(first: int, past: int, pauses: Iterable[Span]) -> bool:
    """Whether there was a gap for at least half of the same hours, a day or a week before."""
    earlier = [each for each in pauses if each[1] <= first]
    shared = (min(past, stop + period) - max(first, start + period) for start, stop in earlier for period in _PERIODS)
    return any(2 * each >= past - first for each in shared)
