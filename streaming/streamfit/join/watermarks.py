"""Says up to which time both streams are whole, and so which windows may close."""

from __future__ import annotations

import math
from collections.abc import Sequence

from streamfit.config.labels import JoinSettings
from streamfit.join.parts import Part
from streamfit.protocol.ranges import Look
from streamfit.store.waiting import BEFORE_ALL, Clock

_OVERDUE_LABELS = 20
"""A source is taken for silent when the events since its last label should have had this many."""


class Watermark:
    """Of the events and one source of labels, in one batch. The labels' clock counts only what was read to the end."""

    def __init__(
        self,
        join: JoinSettings,
        clocks: tuple[Clock, Clock],
        looks: tuple[Look | None, Look | None],
        events: Sequence[Part],
        labels_per_event: float,
        unread_from: float,
    ) -> None:
        """`clocks` and `looks` have the events' first. A source that could not be reached has no look.

        `unread_from` is about the earliest time of the batch's events that are yet to be joined.
        """
        self._join, self._looks = join, looks
        self.events = -math.inf if clocks[0].time is None else min(clocks[0].time, unread_from)
        self.labels = -math.inf if clocks[1].time is None else clocks[1].time
        if (newest := clocks[1].newest) is not None and self.labels < newest <= self.events + join.window_ms:
            passed = sum(each.count_before(newest) - each.count_before(self.labels + 1) for each in events)
            if passed * labels_per_event < _OVERDUE_LABELS:  # one label is enough, as no others can be missing
                self.labels = newest
        since = self.labels if self.labels > -math.inf else min((each.first for each in events), default=math.inf)
        self.silence_ms = int(max(self.events - since, 0))
        unanswered = sum(each.count - each.count_before(self.labels + 1) for each in events)
        self._is_suspect = unanswered * labels_per_event >= _OVERDUE_LABELS or (unanswered > 0 and not labels_per_event)
        self.held = math.inf
        """The labels' clock counts no further than this."""
        self._is_at_end = bool(looks[1] and looks[1].is_at_end)
        is_long, is_overdue = (
            self.silence_ms > join.max_silence_ms,
            self.silence_ms > join.window_ms + join.tolerance_ms,
        )
        self.is_silent = self._is_at_end and (
            (is_long and (is_overdue or self._is_suspect)) or (self._is_suspect and self._is_idle(join.window_ms))
        )

    def before(self, age: int) -> float:
        """Whatever is dated before this has had all its labels of up to that age, as far as any will be waited for."""
        is_overruled = self.is_silent and self._join.on_silence != "wait"
        has_ended = self._is_idle(age) and not (self.is_silent or self._is_suspect)
        events = math.inf if self._is_idle(age, sides=1) else self.events
        labels = math.inf if is_overruled or has_ended else min(self.labels, self.held)
        return min(events, labels) - age - self._join.tolerance_ms

    def unheard_from(self, age: int) -> float:
        """Events from this time on are to be skipped, as their labels would have fallen into the silence."""
        skips = self.is_silent and self._join.on_silence == "skip"
        return max(self.labels, BEFORE_ALL) - age - self._join.tolerance_ms if skips else math.inf

    def _is_idle(self, age: int, sides: int = 2) -> bool:
        """Whether no record has come for so long, on the wall clock."""
        needed = age + self._join.tolerance_ms
        return self._join.close_when_idle and all(
            each and each.is_at_end and each.idle_ms >= max(needed, 1) for each in self._looks[:sides]
        )
