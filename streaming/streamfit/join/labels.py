"""One source's labels: which belongs to which event, and what becomes of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.config.labels import LabelSource
from streamfit.join.files import PartFiles
from streamfit.join.lookup import NONE, Matches
from streamfit.join.parts import KEY, TIME, Part, merged, numbers
from streamfit.join.reading import as_value
from streamfit.store.waiting import BEFORE_ALL, LabelState
from streamfit_connectors.records.arrays import flags

VALUE = "value:"
_MISSED = "missed"
"""The time of the latest event that had been learned without the label when it came."""
CORRECTED, COUNTED = "corrected", "counted"
"""The stages of a label."""


@dataclass(frozen=True)
class Found:
    """The first label in the window of each of some events."""

    has_label: np.ndarray
    delays: np.ndarray
    values: dict[str, pa.Array]
    """By label, with the default where there is none."""


class Labels:
    """A label belongs to every event that has its key, if it lies in that event's window and is the first there."""

    def __init__(
        self, source: LabelSource, state: LabelState, types: Mapping[str, pa.DataType], files: PartFiles
    ) -> None:
        self.source, self.name, self.types = source, source.name, types
        self.learned, self.closed = f"learned:{self.name}", f"closed:{self.name}"
        """The stages of an event."""
        self.parts = Part.opened(files, state.parts)
        self.counts = Counter(state.counts)
        self.forgotten = state.forgotten_ms
        self._files = files
        self._window, self._wait, self._tolerance = source.join.window_ms, source.join.wait_ms, source.join.tolerance_ms

    def add(self, keys: np.ndarray, times: np.ndarray, values: Mapping[str, pa.Array], events: Sequence[Part]) -> None:
        """Keeps new labels, but for copies and for those whose event's window has been closed without them."""
        columns = {TIME: times, KEY + self.name: keys, **{VALUE + label: each for label, each in values.items()}}
        new = Part.of(self._files, pa.record_batch(columns), ())
        rows = new.rows().select(list(columns))
        keys, times = numbers(rows, KEY + self.name), numbers(rows, TIME)
        same = Matches([*self.parts, new], self.name, keys, new.first, new.last)
        first = same.first_between(times, times)
        is_copy = ~same.is_in(new, range(new.count))[first] | (same.rows[first] != np.arange(new.count))
        is_late = self._passed(self.closed, keys, times, self._window, events) >= times - self._window
        missed = self._passed(self.learned, keys, times, self._wait, events)
        self.counts.update(read=len(keys), duplicate=int(is_copy.sum()), late=int((is_late & ~is_copy).sum()))
        if not (is_dropped := is_copy | is_late).all():
            kept = rows.append_column(_MISSED, pa.array(missed)).filter(~is_dropped)
            self.parts.append(Part.of(self._files, kept, (CORRECTED, COUNTED)))
            self.counts["stored"] += len(kept)

    def find(self, events: pa.RecordBatch, is_whole: bool) -> Found:
        """Unless the window `is_whole`, a label after the wait counts only if it is too late for its correction."""
        times = numbers(events, TIME)
        labels, places = self._first_labels(numbers(events, KEY + self.name), times)
        delays = labels.times_at(places) - times
        if not is_whole:
            places = np.where((delays <= self._wait) | labels.has_passed(CORRECTED)[places], places, NONE)
        return Found(places != NONE, delays, self._values(labels, places))

    def is_negative(self, values: Mapping[str, pa.Array]) -> np.ndarray:
        """Whether all of a row's labels are the default, or with none 0."""
        negative = self.source.join.default or 0
        own = (
            as_value(negative if self.source.join.default is None else self.source.join.default, each.type)
            for each in values.values()
        )
        return np.all([flags(pc.equal(each, value)) for each, value in zip(values.values(), own, strict=True)], axis=0)

    def late_positives(
        self, part: Part, span: range, events: Sequence[Part], is_learned: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[pa.RecordBatch]:
        """The events that are learned without these labels, each with its label's time and value."""
        keys, times = self._keys_and_times(part, span)
        waiting = [each for each in events if each.cursor(self.closed) < each.count]
        found = Matches(waiting, self.name, keys, times[0] - self._window, times[-1] + self._tolerance)
        if not len(found):
            return
        labels, places = self._first_labels(np.unique(keys)[found.groups], found.times)
        is_own = labels.is_in(part, span)[places] & ~found.has_passed(self.closed)[:-1] & is_learned(found.times)
        own, places = np.flatnonzero(is_own), places[is_own]
        label_times, values = labels.times[places], self._values(labels, places)
        is_missed = found.times[own] <= numbers(part.rows(), _MISSED)[labels.rows[places]]
        chosen = np.flatnonzero(((label_times > found.times[own] + self._wait) | is_missed) & ~self.is_negative(values))
        for owner, indexes, rows in found.by_part(own[chosen]):
            late = (
                owner.rows().take(rows).drop_columns([TIME]).append_column(TIME, pa.array(label_times[chosen[indexes]]))
            )
            yield late.append_column(VALUE + self.name, values[self.name].take(chosen[indexes]))

    def count(self, before: float, events: Sequence[Part]) -> None:
        """Says what became of each label before that time. Its events must have been read."""
        window, tolerance = self._window, self._tolerance
        for part in self.parts:
            if not (span := part.due(COUNTED, before)):
                continue
            keys, times = self._keys_and_times(part, span)
            found = Matches(events, self.name, keys, times[0] - 2 * window, times[-1] + tolerance)
            event = found.times_at(places := found.last_between(times - 2 * window, times + tolerance))
            others = Matches(self.parts, self.name, keys, times[0] - window - tolerance, times[-1])
            is_first = others.last_between(event - tolerance, times - 1) == NONE
            fates = np.select([places == NONE, event < times - window, is_first], range(3), 3)
            self.counts.update(
                dict(
                    zip(
                        ("unmatched", "late", "matched", "duplicate"),
                        np.bincount(fates, minlength=4).tolist(),
                        strict=True,
                    )
                )
            )
            part.cursors[COUNTED] = span.stop

    def forget(self, until: float) -> None:
        kept = []
        for part in self.parts:
            kept += (rest := part.without_first(count := min(part.done, part.count_before(until))))
            if rest != [part]:
                self.forgotten = max(part.time_at(count - 1), self.forgotten or BEFORE_ALL)
        self.parts = merged(kept)

    def sample(self, most: int) -> dict[str, pa.Array]:
        """Some of each label's values."""
        found: dict[str, list[pa.Array]] = {label: [pa.array([], kind)] for label, kind in self.types.items()}
        for part in self.parts:
            if most > 0:
                rows, most = part.rows().slice(0, most), most - part.count
                for label, pieces in found.items():
                    pieces.append(self._column(rows, label))
        return {label: pa.concat_arrays(pieces) for label, pieces in found.items()}

    def _keys_and_times(self, part: Part, span: range) -> tuple[np.ndarray, np.ndarray]:
        rows = part.rows().slice(span.start, len(span))
        return numbers(rows, KEY + self.name), numbers(rows, TIME)

    def _first_labels(self, keys: np.ndarray, times: np.ndarray) -> tuple[Matches, np.ndarray]:
        first, last = times - self._tolerance, times + self._window
        labels = Matches(self.parts, self.name, keys, first.min(), last.max())
        return labels, labels.first_between(first, last)

    def _values(self, labels: Matches, places: np.ndarray) -> dict[str, pa.Array]:
        pieces = {label: [pa.repeat(as_value(self.source.join.default, kind), 1)] for label, kind in self.types.items()}
        order, taken = np.zeros(len(places), np.int64), 1
        for part, indexes, rows in labels.by_part(places):
            order[indexes], taken, own = taken + np.arange(len(rows)), taken + len(rows), part.rows()
            for label, each in pieces.items():
                each.append(self._column(own, label, rows))
        return {label: pa.concat_arrays(each).take(order) for label, each in pieces.items()}

    def _column(self, rows: pa.RecordBatch, label: str, chosen: np.ndarray | None = None) -> pa.Array:
        """A label that the job has gained or retyped since may have no value."""
        name, kind = VALUE + label, self.types[label]
        is_usable = name in rows.schema.names and kind in (rows.column(name).type, pa.string())
        values = rows.column(name) if is_usable else pa.nulls(len(rows))
        return (values if chosen is None else values.take(chosen)).cast(kind)

    def _passed(self, stage: str, keys: np.ndarray, times: np.ndarray, age: int, events: Sequence[Part]) -> np.ndarray:
        """The time of each label's latest event, if that has passed a stage which the label should have preceded."""
        passed = [each for each in events if each.last >= times[0] - age and each.cursor(stage)]
        if not any(each.time_at(each.cursor(stage) - 1) >= times[0] - age for each in passed):
            events = ()  # as is usual
        found = Matches(events, self.name, keys, times[0] - age, times[-1] + self._tolerance)
        places = found.last_between(times - age, times + self._tolerance)
        return found.times_at(np.where(found.has_passed(stage)[places], places, NONE))
