"""Gets a batch's rows to the nodes, which train or score the first splits while Spark reads the later ones."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt, Halted
from streamfit.cluster.jobs import cancellable
from streamfit.config.settings import Settings
from streamfit.engine.accounts import Outcome
from streamfit.engine.coordinator import Purpose, TrainingCoordinator
from streamfit.engine.workers import Workers
from streamfit.features.choosing import Chooser
from streamfit.features.kinds import table_of_kinds
from streamfit.features.labels import describe, leaks
from streamfit.features.profile import HEAD_BYTES, HEAD_ROWS, Profiles, profiles_of, surveyed_columns
from streamfit.protocol.errors import ClusterError, InputError, ModelError, SourceError
from streamfit.protocol.features import Features
from streamfit.protocol.schema import to_fields
from streamfit.sources.batch import NOTHING_COMMITTED, Batch, require_labels
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import Names

if TYPE_CHECKING:
    from pyspark import SparkContext


log = logging.getLogger("streamfit")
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

    def load(self, batch: Batch, head: Manifest, purpose: Purpose) -> TrainingCoordinator:
        """Returns the finished attempt, whose rows stay on the nodes until the next."""
        columns = self._columns(batch, head)
        started = time.monotonic()
        number = batch.position.batch or 0
        is_settled = purpose is Purpose.TRAIN and head.model is not None and number > self._wary_through
        attempt = self._read(batch, columns, purpose, overlap=is_settled or not batch.may_be_void)
        while batch.is_void:
            if head.model and purpose is Purpose.TRAIN:
                self._wary_through = max(self._wary_through, number + _WARY_BATCHES)
            if attempt.has_begun:
                raise VoidRowsError
            self._revise(batch)
            attempt = self._read(batch, columns, purpose, overlap=False)
        attempt.loading_seconds = time.monotonic() - started
        attempt.finish()
        batch.require_complete(attempt.splits)
        if columns is None and any(split.rows for split in attempt.splits.values()):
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
        self, batch: Batch, columns: tuple[Column, ...] | None, purpose: Purpose, overlap: bool, to_chief: bool = False
    ) -> TrainingCoordinator:
        labels = tuple(Column(name, "string") for name in self._settings.model.labels)
        routing = self._workers.open_attempt(columns or labels)
        routing = replace(routing, nodes=routing.nodes[:1]) if to_chief else routing
        order = batch.order() if overlap else iter(())
        attempt = TrainingCoordinator(self._workers, routing, order, purpose if columns else Purpose.COUNT)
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
            self._workers.open_attempt(())  # only Spark's job has failed, if every node still answers
            raise SourceError(str(error)) from None
        if batch.is_void:
            attempt.cancel()
        return attempt

    def _columns(self, batch: Batch, head: Manifest) -> tuple[Column, ...] | None:
        """None while no record has shown what the source holds."""
        if not head.model:
            if not (fields := self._sample(batch, extended=False)):
                return None
            try:
                self._fit(batch, fields)
            except (InputError, ModelError):
                if (extended := self._sample(batch, extended=True)) == fields:
                    raise
                self._fit(batch, extended)
        assert self._workers.signature is not None
        return self._workers.signature.columns

    def _sample(self, batch: Batch, extended: bool) -> list[Column]:
        timeout = self._settings.cluster.stall_timeout
        deadline = time.monotonic() + 2 * timeout  # a search for failing records has its own, and says more

        def give_up() -> bool:
            return self._halt.forced.is_set() or time.monotonic() > deadline

        with cancellable(self._context, "sample the batch", give_up):
            return batch.fields(self._settings.model.labels, timeout, extended)

    def _fit(self, batch: Batch, fields: list[Column]) -> None:
        """Binds the model to the source's columns. Labels come first, or a misspelt one would pass for a feature."""
        names = Names(field.name for field in fields)
        require_labels(fields, self._settings.model.labels)
        features = self._choose_features(batch, fields) if self._workers.takes_features else None
        self._workers.initialize_model(to_fields(fields), features)
        assert self._workers.signature is not None
        if lacking := names.lacking(self._workers.signature.columns):
            raise InputError(f"The source has {lacking}. {NOTHING_COMMITTED}")

    def _choose_features(self, batch: Batch, fields: list[Column]) -> Features:
        """Reads the batch once more if anything is left to infer. All rows go to one node, as they would alone."""
        chooser, profiles = Chooser(self._settings, fields), Profiles([])
        if chooser.needs_records:
            read = partial(self._read, batch, tuple(surveyed_columns(fields)), Purpose.COUNT, False, to_chief=True)
            attempt = read()
            while batch.is_void:
                self._revise(batch)
                attempt = read()
            attempt.finish()
            if rows := attempt.first_rows(HEAD_ROWS, HEAD_BYTES):
                profiles = profiles_of(fields, rows)
        features = chooser.choose(profiles)
        if chooser.needs_records:
            tasks = [f"{each.column!r} {describe(each)}" for each in features.labels.values()]
            lines = table_of_kinds({name: (features.get(name), why) for name, why in chooser.reasons.items()})
            log.info("%s", "\n".join([f"The model predicts {' and '.join(tasks) or 'no single column'}.", *lines]))
        for warning in leaks(features, profiles):
            log.warning("%s", warning)
        return features
