"""Gets a batch's rows to the nodes, which train or score the first splits while Spark reads the later ones."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamfit.checkpoints.manifest import Manifest
from streamfit.config.settings import Settings
from streamfit.driver.accounts import NOTHING_COMMITTED
from streamfit.driver.feeds.batch import Batch
from streamfit.driver.halt import Halt
from streamfit.driver.jobs import cancellable
from streamfit.driver.rounds import Purpose, Rounds
from streamfit.driver.workers import Workers
from streamfit.errors import InputError
from streamfit.learning.signature import to_fields
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import Names

if TYPE_CHECKING:
    from pyspark import SparkContext


@dataclass(frozen=True)
class Stager:
    _context: SparkContext
    _settings: Settings
    _workers: Workers
    _halt: Halt

    def stage(self, batch: Batch, head: Manifest, purpose: Purpose) -> Rounds:
        columns = self._columns(batch, head)
        table = self._workers.open_stage(
            columns or tuple(Column(name, "string") for name in self._settings.model.labels)
        )
        rounds = Rounds(self._workers, table, batch.order(), purpose if columns else "count")
        rounds.start()
        started = time.monotonic()
        try:
            with cancellable(self._context, "read the batch", lambda: rounds.failure is not None):
                batch.stage(table)
        except BaseException as error:
            rounds.abandon()
            raise rounds.failure or error from None
        rounds.staging_seconds = time.monotonic() - started
        rounds.finish()
        batch.require_complete(rounds.seals)
        if columns is None and any(seal.rows for seal in rounds.seals.values()):
            raise InputError(f"The first records of the batch do not tell its columns. {NOTHING_COMMITTED}")
        return rounds

    def _columns(self, batch: Batch, head: Manifest) -> tuple[Column, ...] | None:
        """None while no record has shown what the source holds."""
        if not head.model:
            deadline = time.monotonic() + self._settings.cluster.stall_timeout
            with cancellable(
                self._context,
                "sample the batch",
                lambda: self._halt.forced.is_set() or time.monotonic() > deadline,
            ):
                fields = batch.fields(self._settings.model.labels)
            if not fields:
                return None
            self._require_labels(fields)
            self._workers.introduce(to_fields(fields))
            assert self._workers.signature is not None
            if lacking := Names(field.name for field in fields).lacking(self._workers.signature.columns):
                raise InputError(f"The source has {lacking}. {NOTHING_COMMITTED}")
        assert self._workers.signature is not None
        return self._workers.signature.columns

    def _require_labels(self, fields: list[Column]) -> None:
        """Comes first, since a misspelt label would otherwise be taken for one more feature."""
        labels = [Column(name, "string") for name in self._settings.model.labels]
        if lacking := Names(field.name for field in fields).lacking(labels):
            raise InputError(f"For `label`, the source has {lacking}. {NOTHING_COMMITTED}")
