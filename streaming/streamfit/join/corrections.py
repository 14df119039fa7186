"""Late positives, which wait their turn among the events that are learned for the first time."""

from __future__ import annotations

import math
from collections.abc import Iterator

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


class Corrections:
    """The queue of one label's late positives, and the flows from which their share is estimated."""

    def __init__(self, state: LabelState, files: PartFiles) -> None:
        self._files = files
        self.parts = Part.opened(files, state.corrections)
        self.flows = state.flows

    @property
    def late_share(self) -> float:
        """Of recent positives, those that came after the wait."""
        _, early, late = self.flows
        return late / (early + late) if late else 0.0

    def add(self, rows: pa.RecordBatch) -> None:
        """Takes events, each with its label's time and value."""
        unkeyed = rows.select([name for name in rows.schema.names if not name.startswith((KEY, SORTED, ORDER))])
        self.parts = merged([*self.parts, Part.of(self._files, unkeyed, [_LEARNED])])
        self.flows = (*self.flows[:2], self.flows[2] + len(rows))

    def observe(self, events: int, positives: int) -> None:
        """Takes events that are learned for the first time."""
        fading = _MEMORY_EVENTS / (_MEMORY_EVENTS + events)
        seen, early, late = (each + new for each, new in zip(self.flows, (events, positives, 0), strict=True))
        self.flows = (seen * fading, early * fading, late * fading)

    def take(self, due: np.ndarray, kept: float) -> Iterator[tuple[pa.RecordBatch, pa.Array, np.ndarray]]:
        """Takes the rising times at which other rows are due. Yields events, their values and the rows to precede.

        `kept` is the share of the events that those rows are.
        """
        if not (self.parts and len(due)):
            return
        gap = kept * self.flows[0] / (_MOST_PACE * max(self.flows[2], self._queued()))
        spans = [
            (each, span)
            for each in self.parts
            if (span := each.due(_LEARNED, due[-1] + 1)[: math.ceil(len(due) / gap)])
        ]
        times = np.concatenate(
            [np.empty(0, np.int64), *(numbers(each.rows(), TIME)[span.start : span.stop] for each, span in spans)]
        )
        order, steps = np.argsort(times, kind="stable"), np.arange(len(times)) * gap
        places = np.empty(len(times), np.int64)
        places[order] = np.maximum.accumulate(np.searchsorted(due, times[order]) - steps) + steps + 1e-6
        for part, span in spans:
            own, places = places[: len(span)], places[len(span) :]
            if len(own := own[own < len(due)]):
                rows = part.rows().slice(span.start, len(own))
                part.cursors[_LEARNED] += len(own)
                yield rows, next(rows.column(name) for name in rows.schema.names if name.startswith(VALUE)), own
        self.parts = [rest for each in self.parts for rest in each.without_first(each.done)]

    def _queued(self) -> int:
        return sum(each.count - each.done for each in self.parts)
