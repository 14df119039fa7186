"""One micro-batch's work on the waiting events. It depends on the commit before it and on its input alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamfit.config.labels import LabelSources
from streamfit.join import clock
from streamfit.join.columns import ModelColumns
from streamfit.join.files import PartFiles
from streamfit.join.labels import CORRECTED, COUNTED
from streamfit.join.lessons import Closed, Fate, Lesson, Lessons, Release
from streamfit.join.lookup import NONE, Matches
from streamfit.join.parts import KEY, TIME, Part, merged, numbers
from streamfit.join.silences import Seen
from streamfit.join.watermarks import Watermark
from streamfit.protocol.ranges import Position
from streamfit.store.waiting import JoinState, LabelState
from streamfit_connectors.records.contract import Reject

ROUND_BYTES = 64 << 20
"""Of the stored events that are released together. Their order is exact within a round."""
_STRAGGLERS = 20
"""So many old events, or a tenth of a piece, do not make the gaps between old labels worth another look."""


class Span(NamedTuple):
    """Rows of a part that are due for one source."""

    lessons: Lessons
    part: Part
    rows: range

    def read(self) -> pa.RecordBatch:
        return self.part.rows().slice(self.rows.start, len(self.rows))


class Join:
    """The labels are added first. Then each piece of the events takes `add_events`, `release`, `close` and `tidy`."""

    def __init__(
        self,
        sources: LabelSources,
        types: Mapping[str, pa.DataType],
        state: JoinState,
        position: Position,
        files: PartFiles,
        batch: int,
    ) -> None:
        """`types` has each label's, and `batch` names the files that it writes."""
        self._state, self._position, self._files, self._batch = state, position, files, batch
        self.sources = {
            each.name: Lessons(
                each, state.labels.get(each.name) or LabelState(), {label: types[label] for label in each.labels}, files
            )
            for each in sources
        }
        self.events = Part.opened(files, state.parts)
        stages = {
            COUNTED,
            *(stage for each in self.sources.values() for stage in (each.labels.learned, each.labels.closed)),
        }
        self._stages = sorted(stages)
        for part in self.events:  # of sources that the job no longer has
            part.cursors = {stage: cursor for stage, cursor in part.cursors.items() if stage in stages}
        self._earliest_new = math.inf
        self.fates: Counter[Fate] = Counter()
        """Of the events that have stopped waiting."""
        self.rejects: list[Reject] = []

    def add_labels(self, name: str, keys: np.ndarray, times: np.ndarray, values: Mapping[str, pa.Array]) -> None:
        own, look = self.sources[name], self._position.labels[name].look
        own.labels.add(keys, times, values, self.events)
        own.state = own.state.model_copy(update={"clock": clock.after_reading(own.state.clock, times, look)})
        own.labels.forget(-math.inf)
        self.state()

    def add_events(self, keys: Mapping[str, np.ndarray], times: np.ndarray, columns: Mapping[str, pa.Array]) -> Part:
        """`keys` has those for each source."""
        own = {TIME: times, **{KEY + name: each for name, each in keys.items()}, **columns}
        self.events.append(new := Part.of(self._files, pa.record_batch(own), self._stages))
        for name, each in self.sources.items():
            each.labels.counts["repeated_key"] += self._repeats(new, name, each.join.window_ms)
        if new.count > _STRAGGLERS:
            self._earliest_new = new.time_at(max(_STRAGGLERS, new.count // 10))
        look = self._position.look
        read = clock.after_reading(self._state.clock, times, look)
        self._state = self._state.model_copy(update={"clock": read, "events": self._state.events + new.count})
        return new

    def set_watermarks(self, unread_from: float = math.inf) -> None:
        """Precedes `release`. Unless the batch has no more events, it takes about the earliest time of those."""
        look = self._position.look
        self._is_at_end = unread_from == math.inf and bool(look and look.is_at_end)
        events = clock.moved(self._state.clock, self._is_at_end)
        self._state = self._state.model_copy(update={"clock": events})
        for name, own in self.sources.items():
            heard = self._position.labels[name].look if name in self._position.labels else None
            if heard and heard.is_at_end:
                own.state = own.state.model_copy(update={"clock": clock.moved(own.state.clock, True)})
            share = min((own.labels.counts["read"] - own.labels.counts["rejected"]) / max(self._state.events, 1), 1)
            clocks = (events, own.state.clock)
            own.watermark = Watermark(own.join, clocks, (look, heard), self.events, share, unread_from)
            seen = Seen(self.events, self._state.events, own.watermark.events)
            own.find_silences(seen, self._earliest_new, self._is_at_end)

    def has_due(self) -> bool:
        return bool(self._due())

    def release(self, columns: ModelColumns) -> Iterator[Lesson]:
        """Yields the rows to learn, in the order of their events, with positives and negatives together."""
        reached = [each for own in self.sources.values() for each in own.queue_corrections(self.events)]
        for spans in _in_rounds(self._due()):
            releases = {span: span.lessons.release(span.read(), columns) for span in spans}
            for span in spans:
                span.part.cursors[span.lessons.labels.learned] = span.rows.stop
            self._count(releases, columns)
            lessons = [
                own.with_corrections(theirs, columns)
                for own in self.sources.values()
                if (theirs := [each for span, each in releases.items() if span.lessons is own])
            ]
            if len((lesson := Lesson.in_order(lessons)).due):
                yield lesson
        self._count({}, columns)
        for part, cursor in reached:
            part.cursors[CORRECTED] = cursor

    def close(self, columns: ModelColumns) -> Iterator[Closed]:
        """Yields the events whose windows have closed. They must have their predictions."""
        for part in sorted(self.events, key=lambda each: each.first):
            for own in self.sources.values():
                if rows := part.due(own.labels.closed, own.watermark.before(own.join.window_ms)):
                    yield own.close(Span(own, part, rows).read(), columns)
                    part.cursors[own.labels.closed] = rows.stop

    def tidy(self) -> None:
        """Counts labels and drops what is old, but only if no event is unread: a backlog may be in any order."""
        self.events = [rest for each in self.events for rest in each.with_keys_apart()]
        if self._is_at_end:
            oldest = _oldest(self.events)
            until = min(self._forget(own, oldest) for own in self.sources.values())
            self.events = [
                rest
                for each in self.events
                for rest in each.without_first(0 if each.cursors else each.count_before(until))
            ]
        self.events = merged(self.events)
        for own in self.sources.values():
            mark, stage = own.watermark, own.labels.learned
            overdue = mark.events - _oldest(self.events, stage) - own.join.wait_ms - own.join.tolerance_ms
            update = {"silence_ms": mark.silence_ms, "is_silent": mark.is_silent, "overdue_ms": int(max(overdue, 0))}
            own.state = own.state.model_copy(update=update)
        self.state()

    def state(self) -> JoinState:
        """Writes the parts that are new."""

        def stored(parts: list[Part]) -> tuple[object, ...]:
            return tuple(each.stored(self._batch) for each in parts)

        labels = {
            name: own.state.model_copy(
                update={
                    "key": own.join.key.events,
                    "parts": stored(own.labels.parts),
                    "corrections": stored(own.corrections.parts),
                    "forgotten_ms": own.labels.forgotten,
                    "counts": dict(+own.labels.counts),
                    "flows": own.corrections.flows,
                    "closings": own.closings,
                }
            )
            for name, own in self.sources.items()
        }
        return self._state.model_copy(update={"parts": stored(self.events), "labels": labels})

    def _due(self) -> list[Span]:
        spans = (
            Span(own, part, part.due(own.labels.learned, own.watermark.before(own.join.wait_ms)))
            for own in self.sources.values()
            for part in self.events
        )
        due = [each for each in spans if each.rows]
        return sorted(due, key=lambda each: each.part.time_at(each.rows.start) + each.lessons.join.wait_ms)

    def _count(self, releases: Mapping[Span, Release], columns: ModelColumns) -> None:
        """An event stops waiting when it has been due for every source."""
        for part in self.events:
            rows = range(part.cursor(COUNTED), min(part.cursor(each.labels.learned) for each in self.sources.values()))
            if not rows:
                continue
            spans = [Span(own, part, rows) for own in self.sources.values() if own.labels.learned in part.cursors]
            found = [releases.get(span) or span.lessons.release(span.read(), columns) for span in spans]
            fates = np.max([np.zeros(len(rows), np.int8), *(each.fates for each in found)], axis=0)
            counts = dict(zip(Fate, np.bincount(fates, minlength=len(Fate)).tolist(), strict=True))
            self.fates.update(counts)
            self.rejects += _first_of([reject for each in found for reject in each.rejects], counts[Fate.REJECTED])
            part.cursors[COUNTED] = rows.stop

    def _forget(self, own: Lessons, oldest_event: float) -> float:
        """Returns the time before which that source needs no event's key."""
        window, tolerance = own.join.window_ms, own.join.tolerance_ms
        whole = own.watermark.before(window) + window
        own.labels.count(whole, self.events)
        until = min(min(whole, own.watermark.events, _oldest(own.labels.parts)) - 2 * window, oldest_event) - tolerance
        own.labels.forget(until)
        return until

    def _repeats(self, new: Part, name: str, window: int) -> int:
        """The events that have the key of another, which was read before them and lies within a window of them."""
        keys, times = (numbers(new.rows(), each) for each in (KEY + name, TIME))
        others = Matches(self.events[:-1], name, keys, new.first - window, new.last + window)
        is_repeat = others.first_between(times - window, times + window) != NONE
        if len(np.unique(keys)) < len(keys):
            order = np.argsort(keys, kind="stable")
            is_repeat[order[1:][(np.diff(keys[order]) == 0) & (np.diff(times[order]) <= window)]] = True
        return int(is_repeat.sum())


def _oldest(parts: list[Part], stage: str | None = None) -> float:
    """The time of the first row that has not passed that stage, or all."""
    cursors = ((each, each.cursor(stage) if stage else each.done) for each in parts)
    return min((each.time_at(row) for each, row in cursors if row < each.count), default=math.inf)


def _in_rounds(spans: list[Span]) -> Iterator[list[Span]]:
    taken: list[Span] = []
    size = 0.0
    for span in spans:
        taken.append(span)
        if (size := size + span.part.size * len(span.rows) / span.part.count) >= ROUND_BYTES or span is spans[-1]:
            yield taken
            taken, size = [], 0


def _first_of(rejects: list[Reject], count: int) -> Iterator[Reject]:
    """Several sources may each reject an event, which counts once."""
    for reject in rejects:
        if count > 0:
            yield Reject(reject.position or 0, reject.cause, reject.reason, reject.record, min(reject.count, count))
        count -= reject.count
