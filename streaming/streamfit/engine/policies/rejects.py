"""Notices input that has stopped fitting the job, before a backlog of it is used up as rejects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from streamfit.store.watches import RejectWindow

RECORDS = 1000
FILES = 10
"""The sizes of the two windows. A file that is rejected whole counts as one record, however many it holds."""
_RUNS_PER_WINDOW = 50
_CHANCE_DEVIATIONS = 4


class Count(NamedTuple):
    """How many records were read, and how many of them were rejected."""

    read: int
    rejected: int

    @property
    def fraction(self) -> float:
        return self.rejected / self.read if self.read else 0.0


def total(counts: Sequence[tuple[int, int]]) -> Count:
    return Count(sum(read for read, _ in counts), sum(rejected for _, rejected in counts))


def excess(window: RejectWindow, batch: Sequence[Count], size: int, limit: float) -> Count | None:
    """The recent input, if `batch` takes its rejects past the limit in a job that once stayed within it.

    `batch` is in the order of arrival. It is judged whole and by its end, as the change may lie in its middle.
    """
    whole = total(batch)
    if window.best is None or not whole.rejected:
        return None
    for runs, span in (([*window.runs, whole], max(size, whole.read)), ([*window.runs, *batch], size)):
        recent = _latest(runs, span)
        # A corrected job starts with a window that is still full of rejects, so the newest input must fail too.
        spans = (span, size // 10, min(whole.read, span))
        is_past = recent.read >= size and all(_latest(runs, each).fraction > limit for each in spans)
        if is_past and _was_healthy(Count(*window.best), recent, limit):
            return recent
    return None


def extended(window: RejectWindow, batch: Count, size: int) -> RejectWindow:
    """The window once a batch is committed. Small batches share a run, which bounds their number."""
    if not batch.read:
        return window
    runs = [*window.runs, batch]
    if len(runs) > 1 and max(runs[-2][0], batch.read) < size // _RUNS_PER_WINDOW:
        runs[-2:] = [total(runs[-2:])]
    while total(runs[1:]).read >= size:
        del runs[0]
    recent = _latest(runs, max(size, batch.read))
    best = min(Count(*window.best or recent), recent, key=_highest_plausible)
    return RejectWindow(runs=tuple(runs), best=best)


def _latest(runs: Sequence[tuple[int, int]], size: int) -> Count:
    """The last `size` of the input, or all if there is less. A run that lies partly in it counts in proportion."""
    read, rejected = 0, 0.0
    for run_read, run_rejected in reversed(runs):
        if taken := min(run_read, size - read):
            read, rejected = read + taken, rejected + run_rejected * taken / run_read
    return Count(read, math.ceil(rejected))


def _was_healthy(best: Count, recent: Count, limit: float) -> bool:
    """A job that always rejects about as many as the limit is sometimes under it by chance."""
    return best.fraction <= limit / 2 or (best.fraction <= limit and _highest_plausible(best) < recent.fraction)


def _highest_plausible(count: Count) -> float:
    """The upper end of Wilson's score interval for the fraction."""
    spread = _CHANCE_DEVIATIONS**2
    width = math.sqrt(spread * (count.rejected * (1 - count.fraction) + spread / 4))
    return (count.rejected + spread / 2 + width) / (count.read + spread)
