"""The rows that wait for the user's function, and the results that it gives back."""

from __future__ import annotations

import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from streamfit.tfos.marker import EndPartition
from streamfit.tfos.messages import FunctionReport

BUDGET_BYTES = 32 << 20
"""Tasks pause while an inbox holds more. It is a soft limit, so that a chunk reaches all nodes or none."""


@dataclass
class _Chunk:
    data: bytes | list[Any]
    count: int
    ticket: str | None = None
    """Names the task that waits for these rows' results."""
    flushes: bool = False
    """A task's last chunk is given out at once, as no other may come."""
    since: float = field(default_factory=time.time)


class Results(queue.Queue[Any]):
    """Sends each result to the task whose row it answers. Results that no task waits for stay in the queue."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._owed: deque[tuple[str, int]] = deque()
        self._ready: dict[str, list[Any]] = {}
        self._has_tasks = False
        self.owed = 0
        self.last_given = 0.0

    def expect(self, ticket: str, count: int) -> None:
        with self._changed:
            self._has_tasks = True
            self._owed.append((ticket, count))
            self.owed += count

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self.give([item])

    def give(self, results: Sequence[Any]) -> None:
        with self._changed:
            if not self._has_tasks:
                for result in results:
                    super().put(result)
                return
            if len(results) > self.owed:
                raise ValueError(f"batch_results was given {len(results)} results, and {self.owed} rows await one.")
            self.owed -= len(results)
            self.last_given = time.monotonic()
            at = 0
            while at < len(results):
                ticket, count = self._owed.popleft()
                share = results[at : at + count]
                self._ready.setdefault(ticket, []).extend(share)
                at += len(share)
                if len(share) < count:
                    self._owed.appendleft((ticket, count - len(share)))
            self._changed.notify_all()

    def collect(self, ticket: str, wait: float) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: ticket in self._ready, wait)
            return self._ready.pop(ticket, [])


class Inbox:
    """The rows that wait, pickled until they are wanted. It passes for TensorFlowOnSpark's `queue.Queue`."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._changed = threading.Condition()
        self._chunks: deque[_Chunk] = deque()
        self._bytes = 0
        self._open = _Chunk([], 0)
        self._at = 0
        self._ended = False
        self._last_moved = self._last_added = time.monotonic()
        self.closed = False
        self.smallest_share: int | None = None
        """The fewest rows that any worker was sent, which is known at the end."""
        self.waiting = self.taken = self.discarded = 0

    def add(self, data: bytes | list[Any], count: int, ticket: str | None = None, flushes: bool = False) -> None:
        with self._changed:
            self._last_added = time.monotonic()
            if self.closed:
                self.discarded += count
                return
            if not self.waiting:
                self._last_moved = time.monotonic()
            self._chunks.append(_Chunk(data, count, ticket, flushes))
            self._bytes += len(data)
            self.waiting += count
            self._changed.notify_all()

    def end(self, smallest_share: int | None = None) -> None:
        """No more rows will come."""
        with self._changed:
            self.smallest_share = smallest_share
            self._ended = True
            self._changed.notify_all()

    def close(self) -> None:
        """No more rows will be read."""
        with self._changed:
            self.discarded += self.waiting
            self.waiting = self._bytes = self._at = 0
            self._chunks.clear()
            self._open = _Chunk([], 0)
            self.closed = self._ended = True
            self._changed.notify_all()

    def take(self, count: int, heed_markers: bool = False) -> tuple[list[Any], bool]:
        """Waits for `count` rows, or fewer at a flush or the end. Also says whether it met the end."""
        rows: list[Any] = []
        with self._changed:
            while len(rows) < count:
                chunk = self._open
                if self._at < chunk.count:
                    rows += self._cut(count - len(rows))
                elif rows and chunk.flushes and (chunk.ticket or heed_markers):
                    break
                elif self._chunks:
                    self._open_next()
                elif self._ended:
                    return rows, True
                else:
                    self._changed.wait()
        return rows, False

    def _cut(self, most: int) -> Sequence[Any]:
        chunk = self._open
        rows = chunk.data[self._at : self._at + most]
        self._at += len(rows)
        self.taken += len(rows)
        self.waiting -= len(rows)
        self._last_moved = time.monotonic()
        if chunk.ticket:
            self._results.expect(chunk.ticket, len(rows))
        if not self.waiting:
            self._changed.notify_all()
        return rows

    def _open_next(self) -> None:
        self._open, self._at = self._chunks.popleft(), 0
        self._bytes -= len(self._open.data)
        if isinstance(self._open.data, bytes):
            self._open.data = pickle.loads(self._open.data)
        self._changed.notify_all()

    def has_room(self, wait: float = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._bytes < BUDGET_BYTES, wait)

    def is_drained(self, wait: float | None = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.waiting, wait)

    def report(self) -> FunctionReport:
        with self._changed:
            first = self._open if self._at < self._open.count else next(iter(self._chunks), None)
            owed = self._results.owed
            moved = max(self._last_moved, self._results.last_given)
            return FunctionReport(
                waiting=self.waiting,
                taken=self.taken,
                discarded=self.discarded,
                owed=owed,
                closed=self.closed,
                oldest=time.time() - first.since if first and self.waiting else None,
                quiet=time.monotonic() - self._last_added,
                stalled=time.monotonic() - moved if (self.waiting or owed) and not self.closed else 0,
            )

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if item is None:
            self.end()
        elif isinstance(item, EndPartition):
            self.add([], 0, flushes=True)
        else:
            self.add([item], 1)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """None at the end of the feed."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.waiting or self._ended, timeout if block else 0):
                raise queue.Empty
            return next(iter(self.take(1)[0]), None)

    def task_done(self) -> None:
        """A row counts as consumed once it is taken."""

    def join(self) -> None:
        self.is_drained(wait=None)

    def qsize(self) -> int:
        return self.waiting

    def empty(self) -> bool:
        return not self.waiting
