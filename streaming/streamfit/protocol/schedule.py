"""Which of a node's rows belong to which step. It needs no TensorFlow.

Minibatch k is rows k * batch_size onward of the splits laid end to end, whatever the number of workers.
"""

from __future__ import annotations

import numpy as np

from streamfit.protocol.arrays import Rows


def first_row_of(rank: int, rotation: int, workers: int) -> int:
    """A node gets this row of a split, and every `workers`-th after it."""
    return (rank - rotation) % workers


def steps_alone(rows: Rows, step_plan: np.ndarray) -> tuple[Rows, np.ndarray]:
    """The rows of these steps, and their plan for those."""
    plan, start = step_plan.copy(), int(step_plan[0, 0])
    plan[:, 0] -= start
    return [each[start : start + plan[:, 1].sum()] for each in rows], plan


class Schedule:
    """Plans one node's steps, from the sizes of the splits in their order."""

    def __init__(self, rank: int, workers: int, batch_size: int) -> None:
        self._rank = rank
        self._workers = workers
        self._batch_size = batch_size
        self._starts = [0]
        self._my_starts = [0]
        self._firsts: list[int] = []
        self.steps_done = 0

    def add(self, rows: int, rotation: int) -> None:
        if rows:
            first = first_row_of(self._rank, rotation, self._workers)
            self._starts.append(self._starts[-1] + rows)
            self._my_starts.append(self._my_starts[-1] + len(range(first, rows, self._workers)))
            self._firsts.append(first)

    def take(self, most: int, final: bool) -> np.ndarray:
        """A row for each of the next steps: start among my rows, my rows, all rows, whether I have the first.

        A short minibatch waits for more splits, unless there are to be none.
        """
        total, size = self._starts[-1], self._batch_size
        count = min(most, (-(-total // size) if final else total // size) - self.steps_done)
        if count <= 0:
            return np.empty((0, 4), np.int32)
        edges = np.minimum(np.arange(self.steps_done, self.steps_done + count + 1) * size, total)
        self.steps_done += count
        mine = self._mine_before(edges)
        leads = self._mine_before(edges[:-1] + 1) - mine[:-1]
        return np.stack([mine[:-1] - mine[0], np.diff(mine), np.diff(edges), leads], axis=1).astype(np.int32)

    def _mine_before(self, rows: np.ndarray) -> np.ndarray:
        starts = np.array(self._starts[:-1])
        split = np.searchsorted(starts, rows, side="right") - 1
        within = rows - starts[split] - np.array(self._firsts)[split]
        return np.array(self._my_starts)[split] + (within + self._workers - 1) // self._workers
