"""Trains on a micro-batch's splits in their order, while Spark is still reading the later ones."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from streamfit.cluster.halt import Halted
from streamfit.cluster.transport import PIECE_BYTES
from streamfit.engine.held_model import HeldModel
from streamfit.engine.split_trainer import Purpose, SplitTrainer
from streamfit.engine.workers import Workers
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.splits import Key, Place, SplitReport
from streamfit.protocol.training import (
    AwaitSplits,
    CloseAttempt,
    NewSplits,
    ReadRows,
    SplitAssignment,
    TrainingReport,
)
from streamfit_connectors.records.arrays import arrow_schema

_POLL_SECONDS = 0.5


class TrainingCoordinator(threading.Thread):
    """Assigns each split to the nodes once it is reported and next in order. It runs beside Spark's job."""

    def __init__(
        self,
        workers: Workers,
        routing: BatchRouting,
        order: Iterator[Key],
        purpose: Purpose,
        models: Sequence[HeldModel],
    ) -> None:
        """`models` has the champion first."""
        super().__init__(name="streamfit-coordinator", daemon=True)
        self.splits: dict[Key, SplitReport] = {}
        self._models, self._trainer = models, SplitTrainer(workers, models, purpose)
        self.failure: BaseException | None = None
        self.loading_seconds = 0.0
        self._workers = workers
        self._cluster = workers.cluster
        self._attempt_id, self._columns = routing.attempt_id, routing.columns
        self._order = order
        self._next = next(order, None)
        self._assigned: dict[Key, SplitAssignment] = {}
        self._abandoned = False

    @property
    def reports(self) -> dict[str, TrainingReport]:
        return self._trainer.reports

    @property
    def has_begun(self) -> bool:
        return self._trainer.has_begun

    @property
    def training_seconds(self) -> float:
        return self._trainer.seconds

    @property
    def report(self) -> TrainingReport | None:
        """The champion's."""
        return self.reports.get(self._models[0].name) if self._models else None

    def run(self) -> None:
        try:
            while not self._collect():
                self._train(self._ready(), final=False)
            rest = sorted((key for key in self.splits if key not in self._assigned), key=_sortable)
            self._train(rest, final=True)
        except BaseException as error:
            self.failure = error

    def finish(self) -> None:
        """Called when every task has succeeded, so every report has reached the chief."""
        if not self.failure:
            try:
                self._cluster.ask(self._cluster.chief, CloseAttempt(self._attempt_id))
            except BaseException:
                self.abandon()
                raise
        self.join()
        if self.failure:
            raise self.failure

    def cancel(self) -> None:
        """Ends the attempt once the steps under way are made."""
        self.abandon()
        with suppress(Halted):
            self.finish()

    def abandon(self) -> None:
        self._abandoned = True

    def train_all(self, check_every_step: bool = False) -> None:
        """After `finish`. The rows are still buffered, so Spark need not read them again."""
        seconds = self._trainer.seconds
        self._trainer = SplitTrainer(self._workers, self._models, Purpose.TRAIN, check_every_step)
        self._trainer.seconds = seconds
        self._trainer.run(list(self._assigned.values()), final=True)

    def pieces(self, most_rows: int, most_bytes: int) -> Iterator[pa.RecordBatch]:
        """After `finish`: the rows in their order, if all went to the chief. A piece ends once it reaches a limit."""
        splits, skipped = deque(self._assigned.values()), 0
        while splits:
            request = ReadRows(self._attempt_id, list(splits), most_rows, most_bytes, self._columns, skipped)
            pieces = self._cluster.download(self._cluster.chief, request)
            yield (rows := pa.concat_batches(list(_batches(pieces, arrow_schema(self._columns)))))
            skipped += len(rows)
            while splits and skipped >= splits[0].rows:
                skipped -= splits.popleft().rows

    def _collect(self) -> bool:
        """Waits for new reports, and says whether there will be no more."""

        def has_news(reply: NewSplits) -> bool:
            if self._abandoned:
                raise Halted
            return bool(reply.splits or reply.is_closed)

        request = AwaitSplits(self._attempt_id, len(self.splits), _POLL_SECONDS)
        reply = self._cluster.ask(self._cluster.chief, request, has_news)
        self.splits |= {split.key: split for split in reply.splits}
        return reply.is_closed

    def _ready(self) -> list[Key]:
        ready = []
        while self._next is not None and self._next in self.splits:
            ready.append(self._next)
            self._next = next(self._order, None)
        return ready

    def _train(self, keys: list[Key], final: bool) -> None:
        reports = [self.splits[key] for key in keys if self.splits[key].rows]
        assignments = [SplitAssignment(each.key, each.attempt, each.rows, each.rotation) for each in reports]
        self._assigned |= {each.key: each for each in assignments}
        if self._models:
            self._trainer.run(assignments, final)


def _batches(pieces: Iterator[memoryview], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """One that is too large for a message comes in several, of which only the last is short."""
    held: list[memoryview] = []
    for piece in pieces:
        held.append(piece)
        if len(piece) < PIECE_BYTES:
            yield pa.ipc.read_record_batch(pa.py_buffer(b"".join(held) if held[1:] else piece), schema)
            held.clear()


def _sortable(key: Key) -> list[tuple[bool, Place]]:
    """An outer join in a transform leaves some rows without an origin, so keys may mix numbers and text."""
    return [(isinstance(each, str), each) for each in key]
