"""The life of a micro-batch: stage, train, commit, and after any failure the same again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt, Halted, hide_from_py4j
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import Settings
from streamfit.engine import accounts
from streamfit.engine.accounts import Outcome
from streamfit.engine.coordinator import TrainingCoordinator
from streamfit.engine.loader import BatchLoader
from streamfit.engine.policies import baseline, drift, reject_limit, spikes
from streamfit.engine.policies.fills import FillWatch
from streamfit.engine.policies.retries import Retries
from streamfit.engine.workers import Workers
from streamfit.observability.state import BatchDone, ServiceState
from streamfit.protocol.errors import Diverged, SourceError, StorageError, transient_domain
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.store.deltas import next_delta
from streamfit.store.manifest import Manifest, RecentRejects
from streamfit.store.writer import Writer

if TYPE_CHECKING:
    from pyspark import SparkContext

log = logging.getLogger("streamfit")


class MicroBatches:
    def __init__(
        self,
        context: SparkContext,
        settings: Settings,
        workers: Workers,
        writer: Writer,
        state: ServiceState,
        halt: Halt,
    ) -> None:
        hide_from_py4j()
        self._stager = BatchLoader(context, settings, workers, halt)
        self._settings = settings
        self._workers = workers
        self._writer = writer
        self._state = state
        self._halt = halt
        self._retries = Retries(settings.cluster)
        self._fills = FillWatch()
        self._head_is_known = True
        self._nodes_are_ready = True
        self._storage_works = True
        state.can_train = self._can_train
        self.busy = threading.Lock()
        self.failure: BaseException | None = None
        self.waiting_for_store_since: float | None = None

    def offer(self, offer: PendingBatch) -> None:
        """Returns only when the batch is durable. After one has failed, none is accepted."""
        with self.busy:
            if self.failure or self._halt.asked.is_set():
                raise Halted
            self._guarded(lambda: self._attempt(offer))

    def heal(self) -> None:
        """Replaces nodes that died in a quiet spell, so that the next batch finds them warm."""
        with self.busy:
            if not self.failure and not self._halt.asked.is_set():
                self._guarded(lambda: self._restore(self._head()))

    def score(self, plan: Callable[[Manifest], Batch]) -> tuple[Manifest, dict[str, bytes], Outcome]:
        """Scores other input with the committed model, between two batches. Gives that model too."""
        with self.busy:
            try:
                self._restore(head := self._head())
                rounds = self._stager.stage(batch := plan(head), head, "score")
            except BaseException:
                self._stop_nodes()  # `heal` or the next batch starts them again
                raise
            self._workers.mark_state_stale()
            return head, self._writer.store.parts(head), Outcome.of(batch, rounds.splits, rounds.report)

    def _can_train(self) -> bool:
        return self._nodes_are_ready and self._storage_works and self._workers.live >= self._settings.cluster.workers

    def _restore(self, head: Manifest) -> None:
        """New nodes answer long before they hold the model, so they count as ready only after this."""
        with self._stopping_nodes_on_disk_failure():
            self._workers.restore(head)
        self._nodes_are_ready = True

    @contextmanager
    def _stopping_nodes_on_disk_failure(self) -> Iterator[None]:
        """Unlike the checkpoint's, an executor's disk fails in mid-command, when peers may wait in a collective."""
        try:
            yield
        except StorageError:
            self._stop_nodes()
            raise

    def _stop_nodes(self) -> None:
        self._nodes_are_ready = False
        self._workers.stop()

    def _attempt(self, offer: PendingBatch) -> None:
        head = self._head()
        if offer.is_in(head.position):
            offer.skip()
            return
        started = time.monotonic()
        self._state.enter("training")
        batch = offer.plan(head)
        self._restore(head)
        with self._stopping_nodes_on_disk_failure():
            rounds = self._stager.stage(batch, head, "rehearse" if self._settings.model.spike_factor else "train")
            verdict = spikes.judge(head.loss_level, rounds.report, self._settings.model)
            if not verdict.holds:
                self._finish_training(rounds, head)
        outcome = Outcome.of(batch, rounds.splits, rounds.report)
        if not head.model:
            accounts.fail_if_all_rejected(outcome)
        if not (outcome.rows or outcome.causes or offer.commits_when_empty):
            return
        splits, in_order = reject_limit.splits_of(batch, rounds.splits)
        recent = reject_limit.admit(head, outcome, splits, in_order, self._settings.model.max_reject_fraction)
        committing = time.monotonic()
        manifest = self._commit(head, batch, outcome, verdict, recent)
        ended = time.monotonic()
        self._watch_fills(rounds, manifest)
        if manifest.batch_rows.read:
            self._state.last_data = ended
        phases = {"stage": rounds.loading_seconds, "train": rounds.training_seconds, "commit": ended - committing}
        first_reject = next(iter(outcome.rejects), None)
        self._state.batch_done(BatchDone(manifest, ended - started, phases, first_reject, outcome.by_cause()))

    def _watch_fills(self, rounds: TrainingCoordinator, manifest: Manifest) -> None:
        columns = self._workers.signature.columns if self._workers.signature else ()
        supplied = {name for seal in rounds.splits.values() for name in seal.supplied}
        if warning := self._fills.observe(columns, supplied, sum(seal.rows for seal in rounds.splits.values())):
            log.warning("Batch %d: %s", manifest.batches, warning)

    def _finish_training(self, rounds: TrainingCoordinator, head: Manifest) -> None:
        if rounds.report and self._settings.model.spike_factor:  # so far it has only been scored
            rounds.train_all()
        if rounds.report and not rounds.report.finite:
            log.warning("A step overflowed the model or its optimizer. Training the batch again without it.")
            self._workers.restore(head)
            rounds.train_all(check_every_step=True)
        if rounds.report and not rounds.report.finite:
            raise Diverged("The model's state is not finite, even with every step checked. Nothing was committed.")

    def _commit(
        self, head: Manifest, batch: Batch, outcome: Outcome, verdict: spikes.Verdict, recent_rejects: RecentRejects
    ) -> Manifest:
        settings = self._settings.model
        if verdict.holds:
            outcome = accounts.held_back(outcome, batch, verdict.reason)
        manifest = accounts.successor(head, batch, outcome, settings.max_skipped_fraction)
        losses = outcome.report.step_losses
        drifted, notice = drift.observe(head, losses, settings.drift_threshold)
        compared, warning = baseline.observe(head.baseline, losses, outcome.report.baseline, settings.score_window)
        watched = {"loss_level": verdict.level, "held_batches": head.held_batches + verdict.holds, "drift": drifted}
        manifest = manifest.model_copy(update=watched | {"baseline": compared, "recent_rejects": recent_rejects})
        parts = self._workers.save(next_delta(head.parts)) if outcome.rows and not verdict.holds else None
        if parts:
            manifest = manifest.model_copy(update={"model": self._workers.model})
        self._head_is_known = False
        self.waiting_for_store_since = time.monotonic()
        try:
            manifest = self._writer.commit(manifest, parts, outcome.rejects)
        finally:
            self.waiting_for_store_since = None
        self._head_is_known = True
        self._workers.committed(manifest)
        if verdict.holds:
            self._workers.mark_state_stale()
        for message in filter(None, (verdict.reason, notice, warning)):
            log.warning("Batch %d: %s", manifest.batches, message)
        return manifest

    def _head(self) -> Manifest:
        if not self._head_is_known:
            self._writer.reload()
            self._head_is_known = True
            if self._writer.head != self._state.head:  # the commit went through after all
                self._state.batch_done(BatchDone(self._writer.head, 0.0, {}, None))
        return self._writer.head

    def _guarded(self, attempt: Callable[[], None]) -> None:
        try:
            while not self._succeeds(attempt):
                pass
        except BaseException as error:
            if not isinstance(error, Halted):
                self.failure = error
            raise
        finally:
            self._state.enter("waiting")

    def _succeeds(self, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
        except Exception as error:
            self._halt.raise_if_forced()
            self._storage_works = transient_domain(error) != "storage"
            if self._storage_works:
                self._stop_nodes()
            self._pause(error)
            return False
        self._storage_works = True
        self._retries.succeeded()
        return True

    def pause_after(self, error: Exception) -> None:
        """For a failure of the stream itself: waits before it is started again, or raises if it is not to be."""
        self._retries.forget_if_quiet()
        if transient_domain(error) and not isinstance(error, SourceError):
            try:
                self._writer.require_room()  # Spark keeps its log there, and Java's errors have no errno
            except StorageError as unwritable:
                error = unwritable
            except OSError:
                pass
        self._pause(error)

    def _pause(self, error: Exception) -> None:
        """Waits before the next try, or raises if there is to be none."""
        pause = self._retries.pause_after(error)
        self._state.enter("recovering")
        self._state.retries[str(transient_domain(error))] += 1
        log.warning("%s\nTrying again from the last commit in %s.", error, spell_duration(pause))
        self._halt.sleep(pause)
