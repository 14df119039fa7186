"""Late positives, which wait their turn among the events that are learned for the first time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamfit.join.files import PartFiles
from streamfit.join.labels import VALUE
from streamfit.join.parts import KEY, ORDER, SORTED, TIME, Part, merged, numbers
from streamfit.store.waiting import LabelState

_LEARNED = "learned"
_MEMORY_EVENTS = 100_000
_MOST_PACE = 3
"""Times their usual share of the rows. After a night with labels and no events, they would all come in one run."""


class LatePositives(NamedTuple):
    """Events to learn again, with the labels that came after their wait."""

    events: pa.RecordBatch
    values: pa.Array
    places: np.ndarray
    """The other row that each precedes."""


class Corrections:
    """The queue of one label's late positives, and the flows from which their share is estimated."""

    def __init__(self, state: LabelState, files: PartFiles) -> None:
        self._files = files
        self.parts = Part.opened(files, state.corrections)
        self.flows = state.flows

    def add(self, rows: pa.RecordBatch) -> None:
        """Takes events, each with its label's time and value."""
        unkeyed = rows.select([name for name in rows.schema.names if not name.startswith((KEY, SORTED, ORDER))])
        self.parts = merged([*self.parts, Part.of(self._files, unkeyed, [_LEARNED])])

    def spread(
        self, due: np.ndarray, is_negative: np.ndarray, keep_negatives: float
    ) -> tuple[list[LatePositives], np.ndarray]:
        """Places the late positives among other rows, which are due at rising times.

        It also gives each of those rows the share of recent positives that were late. Neither depends on any later
        row or label, or a backlog's predictions would know the future.
        """
        # A kept negative stands for the others. The cap keeps `growth` finite.
        events = np.where(is_negative, min(1 / keep_negatives, _MEMORY_EVENTS), 1)
        passed = np.cumsum(events)
        growth = np.exp(passed / _MEMORY_EVENTS)

        def faded(before: float, new: np.ndarray) -> np.ndarray:
            return (before + np.cumsum(new * growth)) / growth

        def late_flow(places: np.ndarray) -> np.ndarray:
            return faded(self.flows[2], np.bincount(places, minlength=len(due))[: len(due)])

        seen, early = faded(self.flows[0], events), faded(self.flows[1], ~is_negative)
        spans = [(each, span) for each in self.parts if (span := each.due(_LEARNED, due[-1] + 1))]
        own = (numbers(each.rows(), TIME)[span.start : span.stop] for each, span in spans)
        times = np.concatenate([np.empty(0, np.int64), *own])
        order = np.argsort(times, kind="stable")
        earliest = np.searchsorted(due, times[order])
        gaps = seen[earliest] / (_MOST_PACE * late_flow(earliest)[earliest])
        steps, places = np.cumsum(gaps) - gaps, np.empty(len(times), np.int64)
        slots = np.maximum.accumulate((passed - events)[earliest] - steps) + steps
        places[order] = np.searchsorted(passed, slots + 1e-6, "right")
        late = late_flow(places)
        self.flows = (float(seen[-1]), float(early[-1]), float(late[-1]))
        return self._take(spans, places, len(due)), late / np.where(late > 0, early + late, 1)

    def _take(self, spans: list[tuple[Part, range]], places: np.ndarray, count: int) -> list[LatePositives]:
        """Takes from the queue those whose place is among the `count` rows."""
        taken = []
        for part, span in spans:
            own, places = places[: len(span)], places[len(span) :]
            if len(own := own[own < count]):
                rows = part.rows().slice(span.start, len(own))
                part.cursors[_LEARNED] += len(own)
                values = next(rows.column(name) for name in rows.schema.names if name.startswith(VALUE))
                taken.append(LatePositives(rows, values, own))
        self.parts = [rest for each in self.parts for rest in each.without_first(each.done)]
        return taken
