"""Gets a batch's rows to the nodes, which train or score the first splits while Spark reads the later ones."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt
from streamfit.cluster.jobs import cancellable
from streamfit.config.settings import Settings
from streamfit.engine.accounts import NOTHING_COMMITTED
from streamfit.engine.coordinator import Purpose, TrainingCoordinator
from streamfit.engine.workers import Workers
from streamfit.protocol.errors import InputError, ModelError
from streamfit.protocol.schema import to_fields
from streamfit.sources.batch import Batch
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import Names

if TYPE_CHECKING:
    from pyspark import SparkContext


@dataclass(frozen=True)
class BatchLoader:
    _context: SparkContext
    _settings: Settings
    _workers: Workers
    _halt: Halt

    def stage(self, batch: Batch, head: Manifest, purpose: Purpose) -> TrainingCoordinator:
        columns = self._columns(batch, head)
        started = time.monotonic()
        rounds = self._read(batch, columns, purpose)
        while batch.is_void:  # only under a transform, where nothing is trained before the job has ended
            rounds.abandon()
            with cancellable(self._context, "examine the batch", self._halt.forced.is_set):
                batch.revise(self._settings.cluster.stall_timeout)
            rounds = self._read(batch, columns, purpose)
        rounds.loading_seconds = time.monotonic() - started
        rounds.finish()
        batch.require_complete(rounds.splits)
        if columns is None and any(seal.rows for seal in rounds.splits.values()):
            raise InputError(f"The first records of the batch do not tell its columns. {NOTHING_COMMITTED}")
        return rounds

    def _read(self, batch: Batch, columns: tuple[Column, ...] | None, purpose: Purpose) -> TrainingCoordinator:
        table = self._workers.open_attempt(
            columns or tuple(Column(name, "string") for name in self._settings.model.labels)
        )
        rounds = TrainingCoordinator(self._workers, table, batch.order(), purpose if columns else "count")
        rounds.start()
        try:
            with cancellable(self._context, "read the batch", lambda: rounds.failure is not None):
                batch.stage(table)
        except BaseException as error:
            rounds.abandon()
            raise rounds.failure or error from None
        if batch.is_void and rounds.failure:
            raise rounds.failure
        return rounds

    def _columns(self, batch: Batch, head: Manifest) -> tuple[Column, ...] | None:
        """None while no record has shown what the source holds."""
        if not head.model:
            if not (fields := self._sample(batch, extended=False)):
                return None
            try:
                self._fit(fields)
            except (InputError, ModelError):
                if (extended := self._sample(batch, extended=True)) == fields:
                    raise
                self._fit(extended)
        assert self._workers.signature is not None
        return self._workers.signature.columns

    def _sample(self, batch: Batch, extended: bool) -> list[Column]:
        timeout = self._settings.cluster.stall_timeout
        deadline = time.monotonic() + 2 * timeout  # a search for failing records has its own, and says more

        def give_up() -> bool:
            return self._halt.forced.is_set() or time.monotonic() > deadline

        with cancellable(self._context, "sample the batch", give_up):
            return batch.fields(self._settings.model.labels, timeout, extended)

    def _fit(self, fields: list[Column]) -> None:
        """Binds the model to the source's columns. Labels come first, or a misspelt one would pass for a feature."""
        names = Names(field.name for field in fields)
        if lacking := names.lacking([Column(name, "string") for name in self._settings.model.labels]):
            raise InputError(f"For `label`, the source has {lacking}. {NOTHING_COMMITTED}")
        self._workers.initialize_model(to_fields(fields))
        assert self._workers.signature is not None
        if lacking := names.lacking(self._workers.signature.columns):
            raise InputError(f"The source has {lacking}. {NOTHING_COMMITTED}")
