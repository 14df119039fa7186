"""A stream's own clock, which follows its records' times and ignores wild ones."""

from __future__ import annotations

import numpy as np

from streamfit.protocol.ranges import Look
from streamfit.store.waiting import Clock

AGREEING = 3
"""The clock reaches a time when so many records in a row have."""
_FUTURE_MS = 60_000


def after_reading(clock: Clock, times: np.ndarray, look: Look | None) -> Clock:
    """Takes times in the order in which they were read. Those in the future count only if most are."""
    if look and np.mean(is_future := times > look.time_ms + _FUTURE_MS) <= 0.5:
        times = times[~is_future]
    run = np.append(np.array(clock.tail, np.int64), times)
    agreed = np.lib.stride_tricks.sliding_window_view(run, AGREEING).min(axis=1) if len(run) >= AGREEING else run[:0]
    time, newest = (_latest(before, each) for before, each in zip(clock.pending, (agreed, times), strict=True))
    return clock.model_copy(update={"tail": tuple(run[1 - AGREEING :].tolist()), "pending": (time, newest)})


def moved(clock: Clock, is_at_end: bool) -> Clock:
    """Sets it to what has been read. It may go back, so a burst of wild times holds only until the next records."""
    time, newest = (
        before if now is None else now for before, now in zip((clock.time, clock.newest), clock.pending, strict=True)
    )
    return Clock(tail=clock.tail, time=time, newest=newest, pending=(None, None) if is_at_end else clock.pending)


def _latest(before: int | None, times: np.ndarray) -> int | None:
    return max([*([int(times.max())] if len(times) else []), *([] if before is None else [before])], default=None)
