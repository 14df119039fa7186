"""The work on a micro-batch: training and judging it, and later its snapshot and its commit."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from streamfit.engine import accounts
from streamfit.engine import events as e
from streamfit.engine.accounts import Outcome, TrainedBatch
from streamfit.engine.contest import Contest
from streamfit.engine.coordinator import TrainingCoordinator
from streamfit.engine.event_reader import EventReader
from streamfit.engine.joining import JoinedAttempt
from streamfit.engine.loader import BatchLoader, VoidRowsError
from streamfit.engine.policies import baseline, challengers, drift, one_class, reject_limit, spikes
from streamfit.engine.policies.fills import FillWatch
from streamfit.engine.split_trainer import Purpose
from streamfit.engine.workers import Workers
from streamfit.join.files import PartFiles
from streamfit.protocol.errors import Diverged
from streamfit.protocol.schema import Signature
from streamfit.sources.batch import Batch, EmptyBatch
from streamfit.sources.joined_batch import JoinedBatch
from streamfit.store.manifest import NOTHING, Manifest, Rows
from streamfit.store.ranges import RangeLog
from streamfit.store.writer import Writer
from streamfit_connectors.records.contract import Column

log = logging.getLogger("streamfit")


class Promotion(EmptyBatch):
    """An operator's request, which takes its turn among the batches and so is committed as one of them is."""

    def __init__(self, name: str, base: Manifest) -> None:
        super().__init__(base.position)
        self.name = name


class BatchTrainer:
    """Carries out the effects that take a batch from its plan to a commit. Only `commit` runs beside the others."""

    def __init__(
        self,
        loader: BatchLoader,
        workers: Workers,
        contest: Contest,
        writer: Writer,
        ranges: RangeLog | None,
        waiting: PartFiles | None = None,
        reader: EventReader | None = None,
    ) -> None:
        self._waiting, self._reader = waiting, reader
        self._settings = workers.lineup.settings.model
        self._contest = contest
        self._loader = loader
        self._workers = workers
        self._writer = writer
        self._ranges = ranges
        self._fills = FillWatch()
        self._started = 0.0

    def plan(self, effect: e.Plan) -> e.Planned | e.Skipped:
        self._started = time.monotonic()
        return e.Planned(batch) if (batch := effect.batch.plan(effect.base)) else e.Skipped()

    def train(self, effect: e.Train) -> e.Trained | e.Skipped | e.Overflowed | e.Voided:
        batch, base, settings = effect.plan, challengers.reconciled(effect.base, self._workers.lineup), self._settings
        if isinstance(batch, Promotion):
            return self._promote(batch.name, base)
        if isinstance(batch, JoinedBatch):
            return self._train_joined(batch, base, effect.check_every_step)
        purpose = Purpose.COUNT if effect.check_every_step else Purpose.TRAIN
        try:
            attempt = self._loader.load(
                batch, base, Purpose.SCORE_IN_TRAINING_MODE if settings.spike_factor else purpose, with_challengers=True
            )
        except VoidRowsError:
            log.info(
                "A type has changed or a record has raised in `transform`. Training starts again from the last commit."
            )
            return e.Voided()
        verdict = spikes.judge(base.loss_level, attempt.report, settings)
        has_rows = any(split.rows for split in attempt.splits.values())
        if has_rows and not verdict.holds and (settings.spike_factor or effect.check_every_step):
            attempt.train_all(effect.check_every_step)
        if attempt.report and not attempt.report.finite:
            return _overflowed(effect.check_every_step)
        outcome = Outcome.of(batch, attempt.splits, attempt.report)
        if not base.model:
            accounts.fail_if_all_rejected(outcome)
        if not (outcome.rows or outcome.causes or batch.commits_when_empty):
            return e.Skipped()
        return e.Trained(self._judge(batch, base, attempt, outcome, verdict, bool(outcome.rows) and not verdict.holds))

    def _train_joined(self, batch: JoinedBatch, base: Manifest, check_every_step: bool) -> e.Trained | e.Overflowed:
        assert self._waiting is not None
        assert self._reader is not None
        with JoinedAttempt(self._loader, self._workers, self._waiting, self._reader, batch, base) as attempt:
            attempt.read()
            if not (base.model or base.rows.waiting):
                accounts.fail_if_all_rejected(Outcome.of(batch, attempt.splits, None))
            if self._settings.spike_factor:
                attempt.run(Purpose.SCORE_IN_TRAINING_MODE)
            verdict = spikes.judge(base.loss_level, attempt.report, self._settings)
            attempt.run(Purpose.COUNT if verdict.holds else Purpose.TRAIN, check_every_step)
            if attempt.report and not attempt.report.finite:
                return _overflowed(check_every_step)
            outcome, join = attempt.outcome(verdict.holds)
        base, labels = attempt.base.model_copy(update={"join": join}), attempt.labels
        trained = self._judge(batch, base, attempt, outcome, verdict, attempt.changed_model)
        further = {
            "rejects": [*trained.rejects, *labels.rejects],
            "warnings": [*trained.warnings, *attempt.warnings()],
            "untrained_files": [*trained.untrained_files, *labels.untrained_files],
        }
        return e.Trained(replace(trained, labels_read=labels.count, **further))  # type: ignore[arg-type]

    def take_snapshot(self, effect: e.TakeSnapshot) -> e.SnapshotTaken:
        if not any(batch.changed_model for batch in effect.batches):
            return e.SnapshotTaken(None)
        learning = [name for name, each in effect.batches[-1].manifest.accounts.items() if each.model]
        return e.SnapshotTaken(self._workers.snapshot(effect.head, learning))

    def commit(self, effect: e.Commit) -> e.Committed:
        started, writer = time.monotonic(), self._writer
        if not writer.head_is_known:
            writer.reload()
        if writer.head.sequence == effect.head.sequence:  # or an earlier try went through after all
            for batch in effect.batches:
                if self._ranges and batch.untrained_files and not batch.manifest.position.backfill:
                    self._ranges.spare(batch.manifest.position.batch or 0, batch.untrained_files)
            head = challengers.reconciled(effect.head, self._workers.lineup)
            manifest, rejects = accounts.combined(head, effect.batches)
            writer.commit(manifest, effect.snapshot, rejects)
        elif effect.snapshot:
            effect.snapshot.release(writer.head)
        if self._ranges:
            self._ranges.tidy(writer.head.position)
        if self._waiting:
            self._waiting.drop_others(writer.head.waiting_files, writer.head.batches)
        return e.Committed(writer.head, time.monotonic() - started)

    def _promote(self, name: str, base: Manifest) -> e.Trained | e.Skipped:
        if name == base.name or name not in self._workers.models or not base.accounts.get(name, NOTHING).model:
            return e.Skipped()
        manifest, change = challengers.promoted(base, name)
        manifest = manifest.model_copy(update={"kind": "promotion", "batch_rows": Rows()})
        return e.Trained(TrainedBatch(manifest, changed_model=False, changes=[change]))

    def _judge(
        self,
        batch: Batch,
        base: Manifest,
        attempt: TrainingCoordinator | JoinedAttempt,
        outcome: Outcome,
        verdict: spikes.Verdict,
        changed_model: bool,
    ) -> TrainedBatch:
        """Puts a batch before each policy, any of which may refuse it, and adds it to the account."""
        champion = self._workers.models[base.name]
        settings, signature = champion.spec.settings.model, champion.signature
        read = batch.events if isinstance(batch, JoinedBatch) else batch
        splits, in_order = reject_limit.splits_of(read, attempt.splits)
        recent_rejects = reject_limit.admit(base, outcome, splits, in_order, settings.max_reject_fraction)
        if verdict.holds:
            outcome = accounts.held_back(outcome, batch, verdict.reason)
        manifest = accounts.successor(base, batch, outcome, settings.max_skipped_fraction)
        losses = outcome.report.step_losses
        drifted, drift_notice = drift.observe(base, outcome.report.progressive_losses, settings.drift_threshold)
        compared, far_worse = baseline.observe(base.baseline, losses, outcome.report.baseline, settings.score_window)
        supplied = {name for split in attempt.splits.values() for name in split.supplied}
        all_filled = self._fills.observe(_of_records(batch, signature), supplied, outcome.rows)
        one_class_batches, one_class_warning = one_class.observe(
            base.one_class_batches, outcome.report.label_counts, bool(base.join)
        )
        watched = {
            "model": champion.record if changed_model else base.model,
            "definition": champion.spec.definition,
            "loss_level": verdict.level,
            "held_batches": base.held_batches + verdict.holds,
            "one_class_batches": one_class_batches,
            "drift": drifted,
            "baseline": compared,
            "recent_rejects": recent_rejects,
        }
        manifest = accounts.replayed(base, manifest.model_copy(update=watched))
        manifest, changes = self._contest.judge(manifest, attempt.reports if changed_model else {})
        held = [each.name for each in batch.position.files]
        return TrainedBatch(
            manifest,
            changed_model,
            outcome.rejects,
            outcome.by_cause(),
            [each for each in (verdict.reason, drift_notice, far_worse, all_filled, one_class_warning) if each],
            time.monotonic() - self._started,
            {"stage": attempt.loading_seconds, "train": attempt.training_seconds},
            changes,
            [*batch.passed_over, *(held if verdict.holds else read.files_rejected_whole(attempt.splits))],
        )


def _of_records(batch: Batch, signature: Signature | None) -> list[Column]:
    """The model's columns that the batch's own records are to supply."""
    late = [label for each in batch.labels for label in each.source.labels] if isinstance(batch, JoinedBatch) else []
    return [each for each in signature.source_columns if each.name not in late] if signature else []


def _overflowed(had_checked_every_step: bool) -> e.Overflowed:
    if had_checked_every_step:
        raise Diverged("The model's state is not finite, even with every step checked. Nothing was committed.")
    log.warning("A step overflowed the model or its optimizer. Training the batch again without it.")
    return e.Overflowed()
