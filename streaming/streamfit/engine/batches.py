"""The work on a micro-batch: training and judging it, and later its snapshot and its commit."""

from __future__ import annotations

import logging
import time

from streamfit.engine import accounts
from streamfit.engine import events as e
from streamfit.engine.accounts import Outcome, TrainedBatch
from streamfit.engine.contest import Contest
from streamfit.engine.coordinator import Purpose, TrainingCoordinator
from streamfit.engine.loader import BatchLoader, VoidRowsError
from streamfit.engine.policies import baseline, challengers, drift, reject_limit, spikes
from streamfit.engine.policies.fills import FillWatch
from streamfit.engine.workers import Workers
from streamfit.protocol.errors import Diverged
from streamfit.sources.batch import Batch, EmptyBatch
from streamfit.store.manifest import NOTHING, Manifest, Rows
from streamfit.store.ranges import RangeLog
from streamfit.store.writer import Writer

log = logging.getLogger("streamfit")


class Promotion(EmptyBatch):
    """An operator's request, which takes its turn among the batches and so is committed as one of them is."""

    def __init__(self, name: str, base: Manifest) -> None:
        super().__init__(base.position)
        self.name = name


class BatchTrainer:
    """Carries out the effects that take a batch from its plan to a commit. Only `commit` runs beside the others."""

    def __init__(
        self, loader: BatchLoader, workers: Workers, contest: Contest, writer: Writer, ranges: RangeLog | None
    ) -> None:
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
            if effect.check_every_step:
                raise Diverged("The model's state is not finite, even with every step checked. Nothing was committed.")
            log.warning("A step overflowed the model or its optimizer. Training the batch again without it.")
            return e.Overflowed()
        outcome = Outcome.of(batch, attempt.splits, attempt.report)
        if not base.model:
            accounts.fail_if_all_rejected(outcome)
        if not (outcome.rows or outcome.causes or batch.commits_when_empty):
            return e.Skipped()
        return e.Trained(self._judge(batch, base, attempt, outcome, verdict))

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
        return e.Committed(writer.head, time.monotonic() - started)

    def _promote(self, name: str, base: Manifest) -> e.Trained | e.Skipped:
        if name == base.name or name not in self._workers.models or not base.accounts.get(name, NOTHING).model:
            return e.Skipped()
        manifest, change = challengers.promoted(base, name)
        manifest = manifest.model_copy(update={"kind": "promotion", "batch_rows": Rows()})
        return e.Trained(TrainedBatch(manifest, changed_model=False, changes=[change]))

    def _judge(
        self, batch: Batch, base: Manifest, attempt: TrainingCoordinator, outcome: Outcome, verdict: spikes.Verdict
    ) -> TrainedBatch:
        """Puts a batch before each policy, any of which may refuse it, and adds it to the account."""
        champion = self._workers.models[base.name]
        settings, signature = champion.spec.settings.model, champion.signature
        splits, in_order = reject_limit.splits_of(batch, attempt.splits)
        recent_rejects = reject_limit.admit(base, outcome, splits, in_order, settings.max_reject_fraction)
        if verdict.holds:
            outcome = accounts.held_back(outcome, batch, verdict.reason)
        manifest = accounts.successor(base, batch, outcome, settings.max_skipped_fraction)
        losses = outcome.report.step_losses
        drifted, drift_notice = drift.observe(base, losses, settings.drift_threshold)
        compared, far_worse = baseline.observe(base.baseline, losses, outcome.report.baseline, settings.score_window)
        supplied = {name for split in attempt.splits.values() for name in split.supplied}
        all_filled = self._fills.observe(signature.columns if signature else (), supplied, outcome.rows)
        changed_model = bool(outcome.rows) and not verdict.holds
        watched = {
            "model": champion.record if changed_model else base.model,
            "definition": champion.spec.definition,
            "loss_level": verdict.level,
            "held_batches": base.held_batches + verdict.holds,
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
            [each for each in (verdict.reason, drift_notice, far_worse, all_filled) if each],
            time.monotonic() - self._started,
            {"stage": attempt.loading_seconds, "train": attempt.training_seconds},
            changes,
            [*batch.passed_over, *(held if verdict.holds else batch.files_rejected_whole(attempt.splits))],
        )
