"""Sends a partition's rows to the workers, and brings back their results."""

from __future__ import annotations

import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from pyarrow import flight

from streamfit.cluster.transport import Client, Peer, WireError, reason_for, verify
from streamfit.ingest.frames import partition_number
from streamfit.ingest.heap import freeze_imports
from streamfit.protocol.errors import ClusterError
from streamfit.protocol.messages import R, Request
from streamfit.tfos.messages import Answers, AwaitRoom, Collect, InboxState, Piece, PlaceChunk, PutChunk
from streamfit.tfos.tasks.chunks import chunks_of, count_rows, pieces_of

_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class Feeder:
    """The functions that Spark's tasks run on a partition."""

    workers: tuple[Peer, ...]
    timeout: float
    reply_key: bytes = field(repr=False)
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def train(self, rows: Iterable[Any]) -> None:
        self._send(pieces_of(rows))

    def train_pickled(self, batches: Iterable[bytes]) -> None:
        """For rows that Spark holds as pickled lists, which then need not be pickled again."""
        self._send(Piece(len(pickle.loads(batch)), batch) for batch in batches)

    def _send(self, pieces: Iterable[Piece]) -> None:
        """Spare rows go round the workers across all partitions, so their shares differ by one at most."""
        freeze_imports("feeding")
        source = f"{self.name} {partition_number()}"
        with ExitStack() as stack:
            lead, *_ = reading = [stack.enter_context(closing(_Worker(each, self.timeout))) for each in self.workers]
            for number, chunk in enumerate(chunks_of(pieces, len(self.workers))):
                # Waiting in mid-chunk could starve a worker that the full one waits for in an all-reduce.
                for worker in reading:
                    while not worker.has_room:
                        worker.note(worker.call(AwaitRoom(_WAIT_SECONDS)))
                if not (reading := [worker for worker in reading if not worker.is_closed]):
                    return
                count = sum(map(count_rows, chunk))
                start = lead.call(PlaceChunk(source, number, count)) if len(chunk) > 1 else 0
                if start is None:
                    continue
                for turn, worker in enumerate(reading):
                    shares = chunk[(turn - start) % len(reading) :: len(reading)]
                    worker.put(source, number, [piece for share in shares for piece in share])

    def inference(self, rows: Iterable[Any]) -> Iterator[Any]:
        """One worker answers a whole partition, in order."""
        source = uuid.uuid4().hex
        sent = received = number = 0
        with closing(_Worker(self.workers[partition_number() % len(self.workers)], self.timeout)) as worker:

            def collect(wait: float) -> list[Any]:
                nonlocal received
                request = Collect(source, received, wait)
                answers: Answers = verify(worker.ask(lambda client: client.read(request)), self.reply_key)
                results = answers.results
                worker.note(answers.inbox)
                received += len(results)
                if worker.is_closed and not results and received < sent:
                    raise ClusterError(f"The function stopped reading with {sent - received} rows unanswered.")
                return results

            try:
                for number, (pieces,) in enumerate(chunks_of(pieces_of(rows), 1)):
                    worker.put(source, number, pieces, answered=True)
                    sent += count_rows(pieces)
                    yield from collect(0)
                    while not worker.has_room:
                        yield from collect(_WAIT_SECONDS)
            finally:
                with suppress(ClusterError):  # the next call reports it, unless the reader has had enough
                    worker.put(source, number + 1, [], answered=True, last=True)
            while received < sent:
                yield from collect(_WAIT_SECONDS)
            collect(0)  # lets the node forget the last results


class _Worker:
    def __init__(self, peer: Peer, timeout: float) -> None:
        self._client = Client(peer)
        self._timeout = timeout
        self.has_room = True
        self.is_closed = False

    def put(self, source: str, number: int, pieces: list[Piece], answered: bool = False, last: bool = False) -> None:
        self.note(self.call(PutChunk(source, number, pieces, answered, last)))

    def note(self, state: InboxState) -> None:
        if state.failure:
            raise ClusterError(state.failure)
        self.has_room, self.is_closed = state.has_room, state.is_closed

    def call(self, request: Request[R]) -> R:
        return self.ask(lambda client: client.call(request))

    def ask(self, request: Callable[[Client], R]) -> R:
        host, deadline = self._client.peer.host, time.monotonic() + self._timeout
        while True:
            try:
                return request(self._client)
            except flight.FlightTimedOutError:
                if time.monotonic() > deadline:
                    raise ClusterError(f"The node on {host} did not answer within `feed_timeout`.") from None
            except WireError as error:
                failure = f"The node on {host} has failed, or was shut down before this job: {reason_for(error)}"
                raise ClusterError(failure) from None

    def close(self) -> None:
        self._client.close()
