"""An attempt at a micro-batch whose labels come late."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamfit.engine.accounts import Outcome
from streamfit.engine.event_reader import EventColumns, EventReader, Events
from streamfit.engine.fitting import Sample
from streamfit.engine.held_model import HeldModel
from streamfit.engine.honest_scores import HonestScores
from streamfit.engine.interleaving import Interleaving
from streamfit.engine.label_reader import LabelsRead, read_labels
from streamfit.engine.loader import BatchLoader
from streamfit.engine.policies import reject_limit
from streamfit.engine.policies.label_warnings import label_warnings
from streamfit.engine.samples import BatchSample, LabelledSample, StoredSample
from streamfit.engine.split_trainer import Purpose, SplitTrainer
from streamfit.engine.spool import Spool
from streamfit.engine.workers import Workers
from streamfit.features.profile import HEAD_ROWS
from streamfit.join.columns import ModelColumns
from streamfit.join.files import PartFiles
from streamfit.join.join import Join
from streamfit.join.lessons import Fate
from streamfit.join.parts import TIME, Part, numbers
from streamfit.protocol.errors import InputError
from streamfit.protocol.schema import from_fields, to_fields
from streamfit.protocol.splits import Key, SplitReport
from streamfit.protocol.training import TrainingReport
from streamfit.sources.batch import EmptyBatch
from streamfit.sources.joined_batch import WAITING_EVENTS, JoinedBatch
from streamfit.store.manifest import NOTHING, Manifest, Rows
from streamfit.store.waiting import JoinState
from streamfit_connectors.records.arrays import element_type
from streamfit_connectors.records.contract import Column

_LABELS_TO_FIT = 100
"""A label's task is inferred from so many values, or from fewer once an event is due."""
_SURVEY_BATCHES = 100
"""So often, the events are sampled for new columns."""
_STEPS_OF_A_WAIT = 8
"""An event's time is rounded down to this part of the wait, as a pause to predict costs more than a step."""


class JoinedAttempt(ExitStack):
    """`read` takes the batch in. Each `run` then joins it anew from the same start."""

    def __init__(
        self,
        loader: BatchLoader,
        workers: Workers,
        files: PartFiles,
        reader: EventReader,
        batch: JoinedBatch,
        base: Manifest,
    ) -> None:
        super().__init__()
        self._loader, self._workers, self._files, self._batch = loader, workers, files, batch
        self._reader = reader
        self._sources = tuple(each.source for each in batch.labels)
        self._settings = workers.lineup.settings.model
        self._start = base.join or JoinState()
        self._events: Spool[Events] = self._spool()
        self._starts: list[float] = []
        self._models: list[HeldModel] = []
        self.base = base
        self.labels = LabelsRead()
        self.splits: dict[Key, SplitReport] = {}
        self.reports: dict[str, TrainingReport] = {}
        self.loading_seconds = self.training_seconds = 0.0

    @property
    def report(self) -> TrainingReport | None:
        return self.reports.get(self.base.name)

    def read(self) -> None:
        """Events are kept as they come until there is a model, which needs some labels or an event that is due."""
        started, batch, base = time.monotonic(), self._batch, self.base
        self._reader.settle()
        readings = [self._loader.label_reading(each) for each in batch.labels]
        self._types = {label: dtype for each in readings for label, dtype in each.types.items()}
        join = self._join()
        for labels, reading in zip(batch.labels, readings, strict=True):
            if labels.has_input:
                read_labels(self._loader, labels, reading, join, base, self._settings, self.labels)
        self._start = join.state()
        counts = [own.labels.counts["read"] - own.labels.counts["rejected"] for own in join.sources.values()]
        if base.model or all(
            count >= (_LABELS_TO_FIT if each.values else 1) for count, each in zip(counts, readings, strict=True)
        ):
            self._fit()
        if not isinstance(batch.events, EmptyBatch):
            columns = EventColumns.of(batch, self._fields(), self._columns.of_events)
            found = self._reader.read(batch.events, columns)
            self.splits, self._events = found.splits, self.enter_context(closing(found.events))
            self._starts, batch.decoded_fields = found.starts, batch.events.decoded_fields
            if self._models and not batch.transform:  # whose types may change with this batch
                self._reader.read_ahead(
                    partial(batch.plan_next, base.model_copy(update={"position": batch.position})), columns
                )
        batch.lost_offsets = sum(
            each.lost_offsets for each in (batch.events, *(own.batch for own in batch.labels)) if each
        )
        if not self._models:
            join = self._join()
            for events, unread_from in self._pieces():
                self._arrive(join, events, unread_from)
                join.tidy()
            self._start, self._events, self._starts = join.state(), self._spool(), []
            if join.has_due():
                self._fit()
        self.loading_seconds = time.monotonic() - started

    def run(self, purpose: Purpose, check_every_step: bool = False) -> None:
        """With `Purpose.COUNT` the rows that are due are passed over. Scoring them leaves the arrivals unpredicted."""
        join, self._scored = self._join(), 0
        if self._models:
            self._learn(join, SplitTrainer(self._workers, self._models, purpose, check_every_step, False), purpose)
        self._state, self._fates = join.state(), join.fates
        self._unfit = SplitReport((WAITING_EVENTS,), rows=join.fates[Fate.TRAINED])
        for reject in join.rejects:
            self._unfit.reject(reject, WAITING_EVENTS)

    @property
    def changed_model(self) -> bool:
        is_new = any(not self.base.accounts[each.name].model for each in self._models)
        return is_new or any(each.trained or each.skipped or each.overall for each in self.reports.values())

    def outcome(self, is_held: bool) -> tuple[Outcome, JoinState]:
        """Raises InputError if the events that were due have stopped fitting."""
        report, fates = self.report or TrainingReport(), self._fates
        outcome = Outcome.of(self._batch, self.splits, report)
        unfit = Outcome.of(_Unfit(self._batch.position), {self._unfit.key: self._unfit}, None)
        account = self.base.model_copy(update={"recent_rejects": self._state.recent_rejects})
        try:
            recent = reject_limit.admit(account, unfit, [self._unfit], True, self._settings.max_reject_fraction)
        except InputError as error:
            raise InputError(f"The events that are due do not fit the model. {error}") from None
        dropped = fates[Fate.TRAINED] if is_held else min(report.skipped, fates[Fate.TRAINED])
        causes: Counter[str] = outcome.causes + unfit.causes
        rows = Rows(
            trained=fates[Fate.TRAINED] - dropped,
            rejected=causes.total(),
            skipped=fates[Fate.SKIPPED] + dropped,
            waiting=outcome.rows - fates.total(),
        )
        state = self._state.model_copy(update={"recent_rejects": recent, "scored": self._state.scored + self._scored})
        return replace(outcome, causes=causes, rejects=[*outcome.rejects, *unfit.rejects], ledger=rows), state

    def warnings(self) -> list[str]:
        found = list(self.labels.warnings)
        for each in self._batch.labels:
            found += label_warnings(each.source, each.state, self._state.labels[each.source.name])
        return found

    def _learn(self, join: Join, trainer: SplitTrainer, purpose: Purpose) -> None:
        columns, champion = self._columns, self._models[0]
        scores = HonestScores(self._models, self.base, {each.name: self._spool() for each in self._models})
        can_predict = bool(self.base.steps or champion.spec.settings.model.warm_start)
        feeding = self.enter_context(
            closing(Interleaving(self._workers, trainer, self._models, columns.columns, can_predict))
        )
        is_trial = purpose is Purpose.SCORE_IN_TRAINING_MODE
        step = max(min(each.join.wait_ms + each.join.tolerance_ms for each in self._sources) // _STEPS_OF_A_WAIT, 1)
        for events, unread_from in self._pieces():
            new = self._arrive(join, events, unread_from)
            if new and not is_trial:
                rows, times = columns.assembled(columns.events(new.rows()).rows, {}), numbers(new.rows(), TIME)
                new.add_columns(scores.as_columns(feeding.feed(join.release(columns), rows, times - times % step)))
            else:
                feeding.feed(join.release(columns), None, np.empty(0, np.int64))
            for closed in join.close(columns):
                scores.add(closed)
            join.tidy()
        trainer.run([], final=True)
        self.reports, self._scored = dict(trainer.reports), scores.scored
        self.training_seconds += trainer.seconds
        if not is_trial:
            trainer.each_model(
                lambda held: self.reports.update({held.name: scores.report(held, trainer.reports.get(held.name))})
            )

    def _fit(self) -> None:
        join, base = self._join(), self.base
        stored = [each for each in join.events if each.cursors]
        events: Sample = BatchSample(self._loader, self._batch.events)
        if stored and not base.model:
            events = StoredSample(from_fields(self._start.fields), stored)

        def values() -> dict[str, Any]:
            return {
                label: each for own in join.sources.values() for label, each in own.labels.sample(HEAD_ROWS).items()
            }

        self._models = self._loader.models(LabelledSample(events, self._sources, self._types, values), base, True)
        for held in (each for each in self._models if not base.accounts.get(each.name, NOTHING).lineage):
            self.base = self.base.with_account(held.name, lineage=f"{held.name}@{base.batches}")
        for source in self._sources if self._models else ():
            self._columns.require_default(source, join.sources[source.name].labels.types)

    @property
    def _columns(self) -> ModelColumns:
        return ModelColumns(
            list(dict.fromkeys(column for each in self._models for column in each.columns)), self._sources
        )

    def _fields(self) -> list[Column]:
        """The events' columns: those that are known, and now and then those that the batch shows."""
        known, batch = self._start.fields, self._batch
        try:
            batch.keyed_by(from_fields(known))
        except InputError:
            known = {}
        if not known or not self.base.batches % _SURVEY_BATCHES:
            found = self._loader.sampling(lambda timeout: batch.own_fields(timeout, extended=not batch.transform))
            known = to_fields(found) | known
            self._start = self._start.model_copy(update={"fields": known})
        return from_fields(known)

    def _pieces(self) -> Iterator[tuple[Events | None, float]]:
        """Each with the start of those after it. A batch with no events has one all the same, as windows may close."""
        for number, (events, _) in enumerate(self._events.with_last(), 1):
            yield events, min(self._starts[number:], default=math.inf)
        if not self._starts:
            yield None, math.inf

    def _arrive(self, join: Join, events: Events | None, unread_from: float) -> Part | None:
        new = join.add_events(events.keys, events.times, events.columns) if events else None
        join.set_watermarks(unread_from)
        return new

    def _join(self) -> Join:
        types = {label: element_type(dtype) for label, dtype in self._types.items()}
        return Join(self._sources, types, self._start, self._batch.position, self._files, self.base.batches + 1)

    def _spool(self) -> Spool[Any]:
        return self.enter_context(closing(Spool[Any](self._files.folder)))


class _Unfit(EmptyBatch):
    def origin(self, place: Any, position: int | None, splits: Any) -> str:
        return WAITING_EVENTS
