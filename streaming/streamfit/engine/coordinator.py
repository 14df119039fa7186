"""Trains on a micro-batch's splits in their order, while Spark is still reading the later ones."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from streamfit.cluster.halt import Halted
from streamfit.engine.held_model import HeldModel
from streamfit.engine.workers import Workers
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.splits import Key, Place, SplitReport
from streamfit.protocol.training import (
    AwaitSplits,
    CloseAttempt,
    NewSplits,
    ReadRows,
    SplitAssignment,
    StepLoss,
    TrainingReport,
)

_POLL_SECONDS = 0.5


class Purpose(Enum):
    """What the nodes do with the rows as they arrive."""

    TRAIN = auto()
    SCORE_IN_TRAINING_MODE = auto()
    SCORE = auto()
    COUNT = auto()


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
        self.reports: dict[str, TrainingReport] = {}
        """By model. It is empty if the batch had no row to train."""
        self._models = self._running = models
        self.failure: BaseException | None = None
        self.loading_seconds = self.training_seconds = 0.0
        self._workers = workers
        self._cluster = workers.cluster
        self._attempt_id = routing.attempt_id
        self._order = order
        self._next = next(order, None)
        self._purpose = purpose
        self._assigned: dict[Key, SplitAssignment] = {}
        self.has_begun = False
        self._abandoned = False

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
        assignments = list(self._assigned.values())
        self._begin_training(assignments, check_every_step)
        self._command(assignments, final=True)

    def first_rows(self, most_rows: int, most_bytes: int) -> pa.Table | None:
        """After `finish`: those of them that the chief holds."""
        request = ReadRows(list(self._assigned.values()), most_rows, most_bytes)
        data = self._cluster.chief.program.read(request)
        return pa.ipc.open_stream(data).read_all() if data else None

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
        if self._purpose is Purpose.COUNT or not (assignments or (final and self.has_begun)):
            return
        if not self.has_begun and self._purpose is not Purpose.TRAIN:
            self._running = self._models[:1]
            self._models[0].begin_scoring(in_training_mode=self._purpose is Purpose.SCORE_IN_TRAINING_MODE)
        elif not self.has_begun:
            self._begin_training(assignments, check_every_step=False)
        self.has_begun = True
        self._command(assignments, final)

    def _command(self, assignments: Sequence[SplitAssignment], final: bool) -> None:
        def train(held: HeldModel) -> None:
            # Held-out rows may be scored for a challenger, in the champion's place.
            reports = held.train(assignments, final, held is not self._models[0] or self._purpose is Purpose.SCORE)
            if final:
                self.reports[held.name] = combined([each for each in reports if each])

        started = time.monotonic()
        self._each_model(train)
        self.training_seconds += time.monotonic() - started

    def _begin_training(self, assignments: Sequence[SplitAssignment], check_every_step: bool) -> None:
        self._running = self._models
        self._each_model(lambda held: held.begin(check_every_step, assignments[0].rotation))

    def _each_model(self, action: Callable[[HeldModel], None]) -> None:
        champion, *challengers = self._running
        action(champion)
        for held in (each for each in challengers if each.name not in self._workers.retired):
            with self._workers.retiring(held.name):
                action(held)


def combined(reports: Sequence[TrainingReport]) -> TrainingReport:
    """The chief's report, with each step's loss summed over the nodes."""
    losses = np.sum([each.step_losses for each in reports], 0).tolist()
    return replace(reports[0], step_losses=[StepLoss(*step) for step in losses])


def _sortable(key: Key) -> list[tuple[bool, Place]]:
    """An outer join in a transform leaves some rows without an origin, so keys may mix numbers and text."""
    return [(isinstance(each, str), each) for each in key]
