"""A stream's own clock, which follows its records' times and ignores wild ones."""

from __future__ import annotations

import numpy as np

from streamfit.protocol.ranges import Look
from streamfit.store.waiting import Clock

AGREEING = 3
"""The clock reaches a time when so many records in a row have."""
_FUTURE_MS = 60_000
_MOST_AHEAD = 100


def after_reading(clock: Clock, times: np.ndarray, look: Look | None) -> Clock:
    """Takes times in the order in which they were read.

    Those in the future count if most are: of all so far, or for so long that it cannot be one device's wrong clock.
    """
    is_future = times > (look.time_ms + _FUTURE_MS if look else np.inf)
    lead = 2 * int(is_future.sum()) - len(times)
    ahead = min(max(clock.ahead + lead, 0), 2 * _MOST_AHEAD) if clock.tail else 2 * _MOST_AHEAD * (lead > 0)
    times = times if ahead >= _MOST_AHEAD else times[~is_future]
    run = np.append(np.array(clock.tail, np.int64), times)
    last = run[-len(times) + 1 - AGREEING :]
    agreed = np.lib.stride_tricks.sliding_window_view(last, AGREEING).min(axis=1) if len(last) >= AGREEING else run[:0]
    time, newest = (_latest(before, each) for before, each in zip(clock.pending, (agreed, times), strict=True))
    update = {"tail": tuple(run[-AGREEING:].tolist()), "pending": (time, newest), "ahead": ahead}
    return clock.model_copy(update=update)


def moved(clock: Clock, is_at_end: bool) -> Clock:
    """Sets it to what has been read. It goes back as far as the last records agree, so wild times do not hold."""
    time, newest = (
        before if now is None else now if before is None else max(now, min(before, max(clock.tail)))
        for before, now in zip((clock.time, clock.newest), clock.pending, strict=True)
    )
    return clock.model_copy(
        update={"time": time, "newest": newest, "pending": (None, None) if is_at_end else clock.pending}
    )


def _latest(before: int | None, times: np.ndarray) -> int | None:
    return max([*([int(times.max())] if len(times) else []), *([] if before is None else [before])], default=None)
