"""Gets a batch's rows to the nodes, which train or score the first splits while Spark reads the later ones."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from streamfit.cluster.halt import Halt, Halted
from streamfit.cluster.jobs import cancellable
from streamfit.config.settings import Settings
from streamfit.engine import fitting
from streamfit.engine.accounts import Outcome
from streamfit.engine.coordinator import TrainingCoordinator
from streamfit.engine.held_model import HeldModel
from streamfit.engine.policies.challengers import reconciled
from streamfit.engine.samples import sample_of
from streamfit.engine.split_trainer import Purpose
from streamfit.engine.workers import Workers
from streamfit.features.profile import HEAD_BYTES, HEAD_ROWS
from streamfit.join.reading import LabelReading
from streamfit.protocol.errors import ClusterError, InputError, SourceError
from streamfit.sources.batch import NOTHING_COMMITTED, Batch
from streamfit.sources.joined_batch import LabelInput
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import SparkContext


log = logging.getLogger("streamfit")
T = TypeVar("T")
_WARY_BATCHES = 100
"""For so many batches after a void attempt, training waits for Spark's job. Undoing it takes a restore."""


class VoidRowsError(Exception):
    """The nodes have learned from rows that must be read again in another way."""


@dataclass
class BatchLoader:
    """Runs the Spark job that reads a batch, beside the coordinator that hands its splits to the nodes."""

    _context: SparkContext
    _settings: Settings
    _workers: Workers
    _halt: Halt
    _wary_through: int = -1

    def load(
        self, batch: Batch, head: Manifest, purpose: Purpose, with_challengers: bool = False
    ) -> TrainingCoordinator:
        """Returns the finished attempt, whose rows stay on the nodes until the next."""
        head = reconciled(head, self._workers.lineup)
        models = self.models(sample_of(self, batch), head, with_challengers)
        columns = tuple(dict.fromkeys(column for each in models for column in each.columns))
        started = time.monotonic()
        number = batch.position.batch or 0
        is_settled = purpose is Purpose.TRAIN and head.model is not None and number > self._wary_through
        attempt = self._read(batch, columns, models, purpose, overlap=is_settled or not batch.may_be_void)
        while batch.is_void:
            if head.model and purpose is Purpose.TRAIN:
                self._wary_through = max(self._wary_through, number + _WARY_BATCHES)
            if attempt.has_begun:
                raise VoidRowsError
            self._revise(batch)
            attempt = self._read(batch, columns, models, purpose, overlap=False)
        attempt.loading_seconds = time.monotonic() - started
        attempt.finish()
        batch.require_complete(attempt.splits)
        if not models and any(split.rows for split in attempt.splits.values()):
            raise InputError(f"The first records of the batch do not tell its columns. {NOTHING_COMMITTED}")
        return attempt

    def score(self, batch: Batch, head: Manifest, in_training_mode: bool) -> Outcome:
        """Scores a batch, and leaves the model as it is."""
        attempt = self.load(batch, head, Purpose.SCORE_IN_TRAINING_MODE if in_training_mode else Purpose.SCORE)
        return Outcome.of(batch, attempt.splits, attempt.report)

    def _revise(self, batch: Batch) -> None:
        with cancellable(self._context, "examine the batch", self._halt.forced.is_set):
            batch.revise(self._settings.cluster.stall_timeout)

    def _read(
        self,
        batch: Batch,
        columns: tuple[Column, ...],
        models: Sequence[HeldModel],
        purpose: Purpose,
        overlap: bool,
        to_chief: bool = False,
    ) -> TrainingCoordinator:
        labels = tuple(Column(name, "string") for name in self._settings.model.labels)
        open_rows = self._workers.open_inbox if to_chief else partial(self._workers.open_attempt, models=models)
        routing = open_rows(columns or labels)
        order = batch.order() if overlap else iter(())
        attempt = TrainingCoordinator(self._workers, routing, order, purpose if columns else Purpose.COUNT, models)
        attempt.start()
        try:
            with cancellable(self._context, "read the batch", lambda: attempt.failure is not None):
                batch.send(routing)
        except BaseException as error:
            attempt.abandon()
            attempt.join()
            if attempt.failure and not isinstance(attempt.failure, Halted):
                raise attempt.failure from None
            if type(error) is not ClusterError:
                raise
            # Only Spark's job has failed, if every node still answers.
            (self._workers.open_inbox if to_chief else self._workers.open_attempt)(())
            raise SourceError(str(error)) from None
        if batch.is_void:
            attempt.cancel()
        return attempt

    def models(self, sample: fitting.Sample, head: Manifest, with_challengers: bool) -> list[HeldModel]:
        """The champion and then the others, each with a state. None while no record has shown what the source holds."""
        workers = self._workers
        champion = workers.models[head.name]
        if not head.model and not fitting.fit_new(workers, champion, sample):
            return []
        if not with_challengers:
            return [champion]
        for held in workers.challengers(head):
            with workers.retiring(held.name):
                self._enter(held, champion if head.model else None, sample)
        return [champion, *(each for each in workers.challengers(head) if each.record)]

    def _enter(self, held: HeldModel, champion: HeldModel | None, sample: fitting.Sample) -> None:
        """Gives a challenger its first state: the trained champion's, unless it has a `warm_start` of its own."""
        if champion and (held.record or not sample.fields(extended=False)):
            return
        own_start = held.spec.settings.model.warm_start not in (None, self._settings.model.warm_start)
        if champion and champion.record and not own_start:
            plan = fitting.fit_again(held, champion.record, champion, sample)
            held.share()
            log.info("The challenger %s begins from the champion's state: %s.", held.name, plan.summary)
        else:
            fitting.fit_new(self._workers, held, sample)

    def fields(self, batch: Batch, extended: bool) -> list[Column]:
        return self.sampling(lambda timeout: batch.fields(self._settings.model.labels, timeout, extended))

    def label_reading(self, labels: LabelInput) -> LabelReading:
        named = [label for spec in self._workers.lineup.values() for label in spec.settings.model.classes]
        return (
            self.sampling(partial(labels.reading, with_classes=named)) if labels.has_input else labels.reading(0, named)
        )

    def sampling(self, sample: Callable[[float], T]) -> T:
        """Gives `sample` its timeout, and cancels its Spark jobs long after that."""
        timeout = self._settings.cluster.stall_timeout
        deadline = time.monotonic() + 2 * timeout  # a search for failing records has its own, and says more

        def give_up() -> bool:
            return self._halt.forced.is_set() or time.monotonic() > deadline

        with cancellable(self._context, "sample the batch", give_up):
            return sample(timeout)

    def first_rows(self, batch: Batch, columns: Sequence[Column]) -> pa.RecordBatch | None:
        """Reads the batch once more."""
        return next(self._at_chief(batch, columns).pieces(HEAD_ROWS, HEAD_BYTES), None)

    def receive(self, batch: Batch, columns: Sequence[Column]) -> TrainingCoordinator:
        """Reads the batch for the driver, which takes its rows from the attempt's `pieces`."""
        attempt = self._at_chief(batch, columns)
        batch.require_complete(attempt.splits)
        return attempt

    def _at_chief(self, batch: Batch, columns: Sequence[Column]) -> TrainingCoordinator:
        """All rows go to one node, as they would alone."""
        read = partial(self._read, batch, tuple(columns), (), Purpose.COUNT, False, to_chief=True)
        attempt = read()
        while batch.is_void:
            self._revise(batch)
            attempt = read()
        attempt.finish()
        return attempt
