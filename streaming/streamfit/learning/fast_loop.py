"""Feeds a run of steps to XLA in chunks, and hands the steps that it leaves to the plain graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from streamfit.learning.compiled import CompiledSteps
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schedule import steps_alone

Run = Callable[[Rows, np.ndarray, int], np.ndarray]
"""Takes rows, a step plan (see `Schedule`) and the first step's number.

It gives each step's loss times this node's rows, and those rows: zeros for a step that was dropped.
"""
_CALL_SECONDS = 0.5
"""Progress shows only between calls, so a slow model gets fewer steps in each."""


def in_chunks(run: Run, capacity: int, rows: Rows, step_plan: np.ndarray, first: int) -> np.ndarray:
    """Runs at most `capacity` rows at a time, or one step if that has more."""
    chunks = _chunks(step_plan, capacity)
    return np.concatenate([run(*steps_alone(rows, step_plan[begin:end]), first + begin) for begin, end in chunks])


def _chunks(step_plan: np.ndarray, capacity: int) -> Iterator[tuple[int, int]]:
    ends, begin = step_plan[:, 0] + step_plan[:, 1], 0
    while begin < len(step_plan):
        end = max(int(np.searchsorted(ends, int(step_plan[begin, 0]) + capacity, side="right")), begin + 1)
        yield begin, end
        begin = end


class FastLoop:
    """A `Run` for one chunk. Steps in a row that have a compiled size go into one XLA call, up to an averaging.

    Which way a step goes depends on that step alone, so the bits do not depend on where calls begin and end.
    `count` follows each call. It gets the rows and the steps that were made, and the last one's number.
    """

    def __init__(
        self, compiled: CompiledSteps, plain: Run, count: Callable[[int, int, int], None], average_every: int | None
    ) -> None:
        self._plain, self._count, self._average_every = plain, count, average_every
        self._most_steps = 1
        self._chunk = compiled.chunk
        self._calls = {size: program.get_concrete_function() for size, program in compiled.many_steps.items()}

    def __call__(self, rows: Rows, step_plan: np.ndarray, first: int) -> np.ndarray:
        sizes, losses, chunk, index = step_plan[:, 1].tolist(), [], None, 0
        while index < len(sizes):
            wanted, done = self._stretch(sizes, index, first), 0
            if wanted:
                chunk = chunk or self._chunk(rows)
                started = time.monotonic()
                made, found = self._calls[sizes[index]](chunk, tf.constant(step_plan[index, 0]), tf.constant(wanted))
                done = int(made)
                self._most_steps = max(int(_CALL_SECONDS * done / max(time.monotonic() - started, 1e-6)), 1)
                losses.append(found.numpy()[:done])
                self._count(done * sizes[index], done, first + index + done - 1)
                index += done
            if done < wanted or not wanted:
                losses.append(self._plain(*steps_alone(rows, step_plan[index : index + 1]), first + index))
                index += 1
        return np.concatenate(losses)

    def _stretch(self, sizes: list[int], index: int, first: int) -> int:
        """How many steps from `index` on can go into one call."""
        if sizes[index] not in self._calls:
            return 0
        most = min(self._most_steps, len(sizes) - index)
        if self._average_every:
            most = min(most, self._average_every - (first + index) % self._average_every)
        return next((count for count in range(1, most) if sizes[index + count] != sizes[index]), most)
