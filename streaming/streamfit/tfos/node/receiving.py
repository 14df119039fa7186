"""The node's end of a feed. Every call may come twice, from a task that timed out or that Spark ran again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

from streamfit.cluster.transport import Handlers, sign
from streamfit.protocol.messages import Pieces
from streamfit.tfos.messages import Answers, AwaitRoom, Collect, InboxState, PlaceChunk, PutChunk
from streamfit.tfos.node.inbox import Inbox, Results

_REMEMBERED = 20_000


class _Recent(OrderedDict[str, Any]):
    """Only a partition that is still being fed can come again, so old ones are forgotten."""

    def note(self, key: str, value: Any) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            self.popitem(last=False)


class Receiver:
    """Puts each of the tasks' chunks into the inbox once, and gives them their results."""

    def __init__(self, inbox: Inbox, results: Results, reply_key: bytes) -> None:
        self._inbox = inbox
        self._results = results
        self._reply_key = reply_key
        self._lock = threading.Lock()
        self._accepted = _Recent()
        self._places = _Recent()
        self._replies = _Recent()
        self._placed = 0
        self.failure: str | None = None

    def handlers(self) -> Handlers:
        return {
            PlaceChunk: self.place,
            PutChunk: self.put_chunk,
            AwaitRoom: lambda request: self._state(request.wait),
            Collect: self.collect,
        }

    def place(self, chunk: PlaceChunk) -> int | None:
        with self._lock:
            last, start = self._places.get(chunk.source, (-1, 0))
            if chunk.number > last:
                start, self._placed = self._placed, self._placed + chunk.count
                self._places.note(chunk.source, (chunk.number, start))
            return start if chunk.number >= last else None

    def put_chunk(self, chunk: PutChunk) -> InboxState:
        with self._lock:
            if chunk.number > self._accepted.get(chunk.source, -1):
                self._accepted.note(chunk.source, chunk.number)
                for count, data in chunk.pieces:
                    self._inbox.add(data, count, chunk.source if chunk.answered else None)
                if chunk.answered and chunk.last:
                    self._inbox.add([], 0, chunk.source, flushes=True)
        return self._state()

    def collect(self, request: Collect) -> Pieces:
        """The last results are kept until the task shows that it has them."""
        start, results = self._replies.pop(request.source, (request.known, []))
        closed = self._inbox.closed  # read first, so that no result can come after it
        if start < request.known or not results:
            results = self._results.collect(request.source, request.wait)
        if results:
            self._replies.note(request.source, (request.known, results))
        return [sign(Answers(results, InboxState(self._inbox.has_room(), closed, self.failure)), self._reply_key)]

    def _state(self, wait: float = 0) -> InboxState:
        return InboxState(self._inbox.has_room(wait), self._inbox.closed, self.failure)
