"""Turns the events that are due into rows to learn, and those whose window has closed into rows to score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamfit.config.labels import LabelSource
from streamfit.join import silences
from streamfit.join.columns import ModelColumns
from streamfit.join.corrections import Corrections
from streamfit.join.files import PartFiles
from streamfit.join.labels import CORRECTED, Found, Labels
from streamfit.join.lookup import uniform
from streamfit.join.parts import KEY, TIME, Part, numbers
from streamfit.join.silences import Seen
from streamfit.join.watermarks import Watermark
from streamfit.protocol.schema import late_share_column, weight_column
from streamfit.store.waiting import DELAY_SECONDS, LabelState, Silences
from streamfit_connectors.records.arrays import arrow_type, pick
from streamfit_connectors.records.contract import Column, Reject

_MEMORY_EVENTS = 20_000
"""Of the match rate."""


class Fate(IntEnum):
    """What becomes of an event for one output. For the job as a whole, the highest counts."""

    SKIPPED = 0
    REJECTED = 1
    TRAINED = 2


class Lesson(NamedTuple):
    """Rows for the nodes to learn, and the time at which each could first have been."""

    rows: pa.RecordBatch
    due: np.ndarray

    @classmethod
    def in_order(cls, lessons: Sequence[Lesson], keys: np.ndarray | None = None) -> Lesson:
        """Sorted by `keys`, or else by time."""
        if len(lessons) == 1:
            return lessons[0]
        rows, due = pa.concat_batches([each.rows for each in lessons]), np.concatenate([each.due for each in lessons])
        keys = due if keys is None else keys
        if (keys[1:] >= keys[:-1]).all():
            return cls(rows, due)
        order = np.argsort(keys, kind="stable")
        return cls(rows.take(order), due[order])


@dataclass(frozen=True)
class Labelled:
    """Those of some stored events that the models can take with their labels."""

    positions: np.ndarray
    events: pa.RecordBatch
    labels: dict[Column, pa.Array]
    rejects: Sequence[Reject]


@dataclass(frozen=True)
class Release:
    """What came of some events that were due for one output."""

    lesson: Lesson
    fates: np.ndarray
    rejects: Sequence[Reject]
    is_negative: np.ndarray
    """For each row of the lesson."""
    sampled_out: int
    last_time: int


@dataclass(frozen=True)
class Closed:
    """Stored events whose window for one source has closed, and those of them that have a label or the default."""

    source: str
    rows: pa.RecordBatch
    labelled: Labelled


class Lessons:
    """The join with one source of labels. `watermark` must be set before anything is taken from it."""

    watermark: Watermark

    def __init__(
        self, source: LabelSource, state: LabelState, types: Mapping[str, pa.DataType], files: PartFiles
    ) -> None:
        self.source, self.join, self.state = source, source.join, state
        self.labels = Labels(source, state, types, files)
        self.corrections = Corrections(state, files)
        self.closings = state.closings

    @property
    def _known_from(self) -> float:
        """An earlier event may have had a label that is gone."""
        return -math.inf if self.labels.forgotten is None else self.labels.forgotten + self.join.tolerance_ms + 1

    def find_silences(self, events: Seen, earliest_new: float, is_at_end: bool) -> None:
        """Their events must not get the `default`. A backlog's wait for a gap to be judged, as a live run's would."""
        found = self.state.silences
        if self.join.default is None or self.join.on_silence == "default":
            found = Silences(skipped=found.skipped)
        else:
            labels = Seen(self.labels.parts, self.labels.counts["stored"], self.watermark.labels)
            found, undecided = silences.advanced(found, self.join, events, labels, self.labels.forgotten, earliest_new)
            self.watermark.held = math.inf if is_at_end else undecided
        update = {
            key: tuple(each for each in getattr(found, key) if each[1] > self._known_from)
            for key in ("spans", "skipped")
        }
        self.state = self.state.model_copy(update={"silences": found.model_copy(update=update)})

    def queue_corrections(self, events: Sequence[Part]) -> list[tuple[Part, int]]:
        """Returns how far each part of the labels has been looked at. Its cursor must wait for the release."""
        before, reached = self.watermark.before(self.join.window_ms) + self.join.window_ms, []
        is_learned = partial(self._is_known, age=self.join.wait_ms)
        for part in self.labels.parts:
            if span := part.due(CORRECTED, before):
                reached.append((part, span.stop))
                if self.join.wait is not None:
                    for rows in self.labels.late_positives(part, span, events, is_learned):
                        self.corrections.add(rows)
        return reached

    def release(self, rows: pa.RecordBatch, columns: ModelColumns) -> Release:
        """It changes nothing, so it may be asked again."""
        join, times = self.join, numbers(rows, TIME)
        found = self.labels.find(rows, is_whole=join.wait is None)
        is_usable, is_negative = self._is_usable(times, found, join.wait_ms), self.labels.is_negative(found.values)
        is_kept = is_usable.copy()
        if join.keep_negatives < 1:
            is_kept &= ~is_negative | (uniform(numbers(rows, KEY + self.labels.name), times) < join.keep_negatives)
        labelled = self._labelled(rows, found.values, np.flatnonzero(is_kept), columns)
        fates = np.where(is_kept, Fate.REJECTED, Fate.SKIPPED).astype(np.int8)
        fates[labelled.positions] = Fate.TRAINED
        is_negative = is_negative[labelled.positions]
        weights = np.where(is_negative, 1 / join.keep_negatives, 1)
        lesson = Lesson(
            self._for_nodes(labelled, weights, columns), times[labelled.positions] + join.wait_ms + join.tolerance_ms
        )
        sampled_out = int((is_usable & ~is_kept).sum())
        return Release(lesson, fates, labelled.rejects, is_negative, sampled_out, int(times[-1]))

    def with_corrections(self, releases: Sequence[Release], columns: ModelColumns) -> Lesson:
        """Counts these, and spreads the late positives that are due among their rows."""
        first = Lesson.in_order([each.lesson for each in releases])
        self._note_skipped(max(each.last_time for each in releases) + 1)
        self.labels.counts["sampled_out"] += sum(each.sampled_out for each in releases)
        if not len(first.due) or (self.join.wait is None and not self.corrections.parts):
            return first
        order = np.argsort(np.concatenate([each.lesson.due for each in releases]), kind="stable")
        is_negative = np.concatenate([each.is_negative for each in releases])[order]
        late, shares = self.corrections.spread(
            first.due - self.join.tolerance_ms, is_negative, self.join.keep_negatives
        )
        if (share := late_share_column(self.labels.name)) in columns.columns:
            values = pa.array(shares.astype(np.float32))
            first = Lesson(first.rows.set_column(columns.columns.index(share), share.name, values), first.due)
        lessons, places = [], []
        for each in late:
            labelled = self._labelled(
                each.events, {self.labels.name: each.values}, np.arange(len(each.events)), columns
            )
            places.append(each.places[labelled.positions])
            lessons.append(Lesson(self._for_nodes(labelled, np.ones(len(places[-1])), columns), first.due[places[-1]]))
            self.labels.counts["corrected"] += len(places[-1])
        return Lesson.in_order([*lessons, first], np.concatenate([*places, np.arange(len(first.due))]))

    def close(self, rows: pa.RecordBatch, columns: ModelColumns) -> Closed:
        times, found = numbers(rows, TIME), self.labels.find(rows, is_whole=True)
        is_stale = times < self._known_from
        is_open = self._is_known(times, self.join.window_ms)
        delays = np.sort(np.maximum(found.delays[is_open & found.has_label], 0))
        events, stale = int(is_open.sum()), int(is_stale.sum())
        counts = self.labels.counts
        counts.update(
            labelled=len(delays), unlabelled=events - len(delays), stale=stale, silenced=len(rows) - events - stale
        )
        counts.update(
            {f"delay_under:{each}": int(np.searchsorted(delays, 1000 * each, "right")) for each in DELAY_SECONDS}
        )
        counts["delay_ms"] += int(delays.sum())
        fading = math.exp(-events / _MEMORY_EVENTS)
        self.closings = (self.closings[0] * fading + events, self.closings[1] * fading + len(delays))
        usable = np.flatnonzero(self._is_usable(times, found, self.join.window_ms))
        return Closed(self.labels.name, rows, self._labelled(rows, found.values, usable, columns, whole=False))

    def _unheard(self, age: int) -> list[tuple[float, float]]:
        """Around the times of the events whose labels of up to that age may have fallen into a silence."""
        known = self.state.silences
        past = silences.harmed(known.spans, age + self.join.tolerance_ms)
        skipped = known.skipped if age == self.join.wait_ms else ()
        return [*past, *skipped, (self.watermark.unheard_from(age) - 1, math.inf)]

    def _is_known(self, times: np.ndarray, age: int) -> np.ndarray:
        """Whether each of these events would have its label here, if it got one by that age."""
        return (times >= self._known_from) & ~silences.is_within(self._unheard(age), times)

    def _is_usable(self, times: np.ndarray, found: Found, age: int) -> np.ndarray:
        return self._is_known(times, age) & (found.has_label | (self.join.default is not None))

    def _note_skipped(self, past: int) -> None:
        """Takes a time just after the last event that has been released."""
        new = [(int(first), int(min(own, past))) for first, own in self._unheard(self.join.wait_ms) if first < past]
        found = self.state.silences
        update = {"skipped": silences.united([*found.skipped, *new])}
        self.state = self.state.model_copy(update={"silences": found.model_copy(update=update)})

    def _labelled(
        self,
        rows: pa.RecordBatch,
        values: Mapping[str, pa.Array],
        chosen: np.ndarray,
        columns: ModelColumns,
        whole: bool = True,
    ) -> Labelled:
        """Unless it is to be `whole`, the events' own columns are left out."""
        labels = columns.labels(self.source, {label: pick(each, chosen) for label, each in values.items()})
        chosen, arrays, rejects = chosen[labels.positions], labels.rows.columns, list(labels.rejects)
        events = rows.slice(0, 0)
        if whole:
            checked = columns.events(rows if len(chosen) == len(rows) else rows.take(chosen))
            events, chosen = checked.rows, chosen[checked.positions]
            arrays, rejects = [pick(each, checked.positions) for each in arrays], [*rejects, *checked.rejects]
        own = zip(columns.of_labels[self.labels.name], arrays, strict=True)
        return Labelled(chosen, events, {column: each.cast(arrow_type(column)) for column, each in own}, rejects)

    def _for_nodes(self, labelled: Labelled, weights: np.ndarray, columns: ModelColumns) -> pa.RecordBatch:
        own = dict.fromkeys(map(weight_column, self.source.labels), pa.array(weights.astype(np.float32)))
        return columns.assembled(labelled.events, labelled.labels | own)
