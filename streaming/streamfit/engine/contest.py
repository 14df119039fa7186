"""Judges the challengers after each batch, and promotes one that has won."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping

from streamfit.engine import accounts
from streamfit.engine.held_model import HeldModel
from streamfit.engine.policies import baseline, challengers, comparison
from streamfit.engine.policies.comparison import Steps
from streamfit.engine.workers import OF_ITS_CODE, Workers
from streamfit.protocol.errors import ConfigError, Diverged, InputError
from streamfit.protocol.training import TrainingReport
from streamfit.store.changes import Change
from streamfit.store.manifest import Challenger, Manifest

log = logging.getLogger("streamfit")


class Contest:
    """`vet` gives the gate's objection to a manifest's champion, or "" if it has none."""

    def __init__(self, workers: Workers, vet: Callable[[Manifest], str] | None) -> None:
        self._workers, self._vet = workers, vet
        self._settings = workers.lineup.settings
        self._refused_until: dict[str, float] = {}

    def judge(self, manifest: Manifest, reports: Mapping[str, TrainingReport]) -> tuple[Manifest, list[Change]]:
        """Takes the account in which only the champion has the batch, and the report of each model that trained."""
        workers = self._workers
        for held in [each for each in workers.challengers(manifest) if each.name in reports]:
            try:
                manifest = self._with_batch(manifest, held, reports[held.name], reports[manifest.name])
            except Diverged as error:
                workers.retire(held.name, str(error))
        winner = self._winner(manifest) if self._settings.promotion.automatic and reports else None
        manifest, changes = challengers.with_retired(manifest, workers.retired, workers.lineup)
        if winner:
            manifest, change = challengers.promoted(manifest, *winner)
            changes.append(change)
        return manifest, changes

    def _winner(self, manifest: Manifest) -> tuple[str, str] | None:
        """The challenger to promote, and why."""
        for name, won in comparison.winners(manifest, self._settings.promotion):
            if name not in self._workers.retired and self._passes_gate(manifest.with_champion(name)):
                margin = f"{-won.judged.mean:.3g} ± {won.bound:.2g}"
                return name, f", as its loss is lower by {margin} over {won.judged.rows:,.0f} rows"
        return None

    def _with_batch(
        self, manifest: Manifest, held: HeldModel, report: TrainingReport, champions: TrainingReport
    ) -> Manifest:
        settings, champion = held.spec.settings.model, self._workers.models[manifest.name]
        before = manifest.challengers.get(held.name) or Challenger(name=held.name)
        if not report.finite:
            raise Diverged("it diverged: its state is not finite.")
        learned = accounts.learned(before, report, settings.max_skipped_fraction)
        watch, far_worse = baseline.observe(before.baseline, report.step_losses, report.baseline, settings.score_window)
        if far_worse and not (manifest.baseline and manifest.baseline.worse_steps):
            raise Diverged(far_worse)
        compared = None
        is_comparable = held.objective == champion.objective
        earlier = before.comparison if before.definition == held.spec.definition else None
        if is_comparable and not (rows := _paired_rows(report, champions)):
            compared = earlier
        elif is_comparable:
            compared = comparison.observe(
                earlier,
                Steps(champions.progressive_losses, champion.spec.settings.model.batch_size),
                Steps(report.progressive_losses, settings.batch_size),
                rows,
                settings.score_window,
                (1 - self._settings.promotion.confidence) / (len(self._workers.lineup) - 1),
            )
        elif not before.model:
            log.warning("%s has another loss than the champion, so only `streamfit promote` can promote it.", held.name)
        update = {"model": held.record, "definition": held.spec.definition, "baseline": watch, "comparison": compared}
        return manifest.with_account(held.name, **learned, **update)

    def _passes_gate(self, candidate: Manifest) -> bool:
        if not (self._vet and (publish := self._settings.publish)):
            return True
        if time.monotonic() < self._refused_until.get(candidate.name, 0):
            return False
        objection = "it has failed"
        try:
            with self._workers.retiring(candidate.name, OF_ITS_CODE):
                objection = self._vet(candidate)
        except (ConfigError, InputError) as error:  # as when it lacks the gate's metric
            objection = str(error).rstrip(".")
        if objection:
            self._refused_until[candidate.name] = time.monotonic() + publish.every
            log.warning("%s beats the champion, and is not promoted: %s.", candidate.name, objection)
        return not objection


def _paired_rows(own: TrainingReport, champions: TrainingReport) -> int:
    """The rows that both have scored. A model has no predictions for events that were waiting when it began."""
    if own.honest_losses is None:
        return own.trained + own.skipped
    rows, theirs = (round(sum(step.rows for step in each.progressive_losses)) for each in (own, champions))
    return rows if rows == theirs else 0
