"""What a commit records of the join with late labels: its files, its clocks and its counts."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from streamfit.store.watches import RecentRejects, Record

WAITING = "waiting"
"""The folder of the files, under the checkpoint root."""
OF_LABELS = ("matched", "duplicate", "late", "unmatched", "rejected")
"""What becomes of a label."""
OF_EVENTS = ("labelled", "unlabelled", "stale", "silenced")
"""What an event's window closes with."""
OF_RULES = ("repeated_key", "sampled_out", "corrected")
"""Further counts of events."""
Span = tuple[int, int]
BEFORE_ALL = -(2**53)
"""Stands for the time of a label before the first."""
DELAY_SECONDS = (1, 10, 60, 300, 900, 3600, 3 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400, 30 * 86400)
"""`delay_under:N` counts the labelled events whose label took at most N seconds, and `delay_ms` sums the delays."""


class WaitingPart(Record):
    """An Arrow file of events or of labels, in the order of their times."""

    file: str = Field(pattern=rf"^{WAITING}/[0-9][^/]*$")
    """Retention deletes it, so it may lie nowhere else."""
    size: int
    sha256: str
    rows: int
    first_ms: int
    last_ms: int
    layout: str
    """Is the same for files that have the same columns."""
    cursors: dict[str, int] = {}
    """For each stage, how many of the first rows have passed it. A stage that is not here has had all."""


class Clock(Record):
    """How far one stream's times have come, in milliseconds."""

    tail: tuple[int, ...] = ()
    """The times of the last records that were read."""
    time: int | None = None
    newest: int | None = None
    """Unlike `time`, one record moves it."""
    pending: tuple[int | None, int | None] = (None, None)
    """The same two, of what has been read since the source was last read to its end."""
    ahead: int = 0
    """By how many the recent records that were dated in the future outnumber the others."""


class Silences(Record):
    """The gaps between one source's labels in which events should have had some."""

    judged_ms: int = BEFORE_ALL
    spans: tuple[Span, ...] = ()
    """The times of the labels before and after each that counts as an outage."""
    pauses: tuple[Span, ...] = ()
    """The same for all of the last days, to tell those that come every night."""
    widest: int = 0
    """The most events in a long gap that was taken for normal."""
    skipped: tuple[Span, ...] = ()
    """Around the events that have been skipped. A label that comes after all must not be learned as a correction."""


class LabelState(Record):
    """The join with one source of labels."""

    key: tuple[str, ...] = ()
    """The events' columns that the stored keys were made of."""
    fields: dict[str, str] = {}
    decoded_fields: dict[str, str] | None = None
    recent_rejects: RecentRejects = RecentRejects()
    clock: Clock = Clock()
    parts: tuple[WaitingPart, ...] = ()
    corrections: tuple[WaitingPart, ...] = ()
    """Late positives that are yet to be learned."""
    forgotten_ms: int | None = None
    """The time of the newest label that has been removed."""
    counts: dict[str, int] = {}
    flows: tuple[float, float, float] = (0, 0, 0)
    """Recent events that were learned, the positives among them, and late positives. All fade."""
    closings: tuple[float, float] = (0, 0)
    """Recent events whose window closed, and those that had a label. Both fade."""
    silence_ms: int = 0
    """How far the events' times are past the labels'."""
    is_silent: bool = False
    silences: Silences = Silences()
    overdue_ms: int = 0
    """How far the events' times are past the moment at which the oldest waiting one was to be learned."""

    @property
    def waiting(self) -> int:
        return self.count("read") - sum(map(self.count, OF_LABELS))

    @property
    def match_rate(self) -> float | None:
        return self.closings[1] / self.closings[0] if self.closings[0] else None

    def count(self, name: str) -> int:
        return self.counts.get(name, 0)

    def status(self) -> dict[str, Any]:
        """Its entry under `labels` in `status --json`."""
        labelled = self.count("labelled")
        return {
            **{name: self.count(name) for name in ("read", *OF_LABELS)},
            "waiting": self.waiting,
            "events": {name: self.count(name) for name in (*OF_EVENTS, *OF_RULES)},
            "corrections_waiting": sum(each.rows - min(each.cursors.values()) for each in self.corrections),
            "match_rate": self.match_rate,
            "mean_delay_seconds": self.count("delay_ms") / labelled / 1000 if labelled else None,
            "silence_seconds": self.silence_ms / 1000,
            "silent": self.is_silent,
        }


class JoinState(Record):
    """The events that wait, and each source of labels by its name."""

    fields: dict[str, str] = {}
    """The events' columns. All are stored, so that a migrated model finds those that it has come to read."""
    clock: Clock = Clock()
    parts: tuple[WaitingPart, ...] = ()
    events: int = 0
    scored: int = 0
    """The champion's predictions that have been held against their labels."""
    recent_rejects: RecentRejects = RecentRejects()
    """Of events that had stopped fitting the model when they were due."""
    labels: dict[str, LabelState] = {}

    def files(self) -> Iterator[WaitingPart]:
        yield from self.parts
        for each in self.labels.values():
            yield from (*each.parts, *each.corrections)
