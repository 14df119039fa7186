"""The node's end of a feed. Every call may come twice, from a task that timed out or that Spark ran again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from streamfit.cluster.transport import sign
from streamfit.tfos.node.inbox import Inbox, Results
from streamfit.tfos.tasks.chunks import Piece

_REMEMBERED = 20_000


class _Recent(OrderedDict[str, Any]):
    """Only a partition that is still being fed can come again, so old ones are forgotten."""

    def note(self, key: str, value: Any) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            self.popitem(last=False)


class Receiver:
    """A `source` is one partition of one feed, and `number` counts its chunks."""

    def __init__(self, inbox: Inbox, results: Results, reply_key: bytes) -> None:
        self._inbox = inbox
        self._results = results
        self._reply_key = reply_key
        self._lock = threading.Lock()
        self._accepted = _Recent()
        self._places = _Recent()
        self._replies = _Recent()
        self._dealt = 0
        self.failure: str | None = None

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"place": self.place, "put_chunk": self.put_chunk, "room": self.room, "collect": self.collect}

    def place(self, source: str, number: int, count: int) -> int | None:
        """Where a chunk starts among all the rows that are dealt, or None if it has been. The lead is asked."""
        with self._lock:
            last, start = self._places.get(source, (-1, 0))
            if number > last:
                start, self._dealt = self._dealt, self._dealt + count
                self._places.note(source, (number, start))
            return start if number >= last else None

    def put_chunk(self, source: str, number: int, pieces: list[Piece], answered: bool, last: bool) -> Any:
        with self._lock:
            if number > self._accepted.get(source, -1):
                self._accepted.note(source, number)
                for count, data in pieces:
                    self._inbox.add(data, count, source if answered else None)
                if answered and last:
                    self._inbox.add([], 0, source, flushes=True)
        return self.room(wait=0)

    def room(self, wait: float) -> dict[str, Any]:
        return {"room": self._inbox.has_room(wait), "closed": self._inbox.closed, "failure": self.failure}

    def collect(self, source: str, known: int, wait: float) -> bytes:
        """The results after the first `known`. The last ones are kept until the task shows that it has them."""
        start, results = self._replies.pop(source, (known, []))
        closed = self._inbox.closed  # read first, so that no result can come after it
        if start < known or not results:
            results = self._results.collect(source, wait)
        if results:
            self._replies.note(source, (known, results))
        return sign((results, self.room(wait=0) | {"closed": closed}), self._reply_key)
