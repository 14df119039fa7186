"""Carries the committed state into a job's edited models, as one commit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt
from streamfit.config.labels import late_labels
from streamfit.config.lineup import Lineup
from streamfit.engine.fitting import Sample, fit_again
from streamfit.engine.loader import BatchLoader
from streamfit.engine.policies.challengers import reconciled
from streamfit.engine.samples import sample_of
from streamfit.engine.workers import Workers
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.ranges import Position
from streamfit.sources.batch import EmptyBatch
from streamfit.sources.choice import Attachment, choose_source
from streamfit.store import repairs
from streamfit.store.fingerprint import LABELS
from streamfit.store.manifest import Manifest, ModelRecord
from streamfit.store.reader import Store
from streamfit.store.watches import Cusum

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Migration:
    """What `migrate` did, or would do."""

    plans: dict[str, MigrationPlan]
    """For each model that has changed."""
    commit: int | None = None

    def __str__(self) -> str:
        lines = [line for name, plan in self.plans.items() for line in (f"{name}: {plan.summary}", *plan.lines())]
        return "\n".join(lines) or "The job fits its checkpoint as it is, so there is nothing to migrate."


def migrate(spark: SparkSession, lineup: Lineup, store: Store, attached: Attachment | None, dry_run: bool) -> Migration:
    """Only a migration that is to be committed claims the fencing token, and only once it has been tried."""
    head = store.latest()
    if not head.model:
        raise ConfigError(f"Nothing has been trained under {store.root.uri} yet, so there is nothing to migrate.")
    source = attached and choose_source(spark, attached, store, head)
    halt = Halt()
    workers = Workers(spark.sparkContext, _on_one_worker(lineup), store, halt)
    workers.late = late_labels(attached.labels) if attached else None
    loader = BatchLoader(spark.sparkContext, workers.lineup.settings, workers, halt)

    def carried(head: Manifest) -> tuple[Manifest, Migration]:
        batch = (source.latest(head) if source else None) or EmptyBatch(Position())
        batch.admit_new_columns()
        return _carried(reconciled(head, lineup), store, workers, sample_of(loader, batch))

    try:
        workers.launch()
        tried: list[tuple[Manifest, Migration]] = []
        head = store.latest(lambda head: tried.append(carried(head)))
        manifest, migration = tried[-1]
        if dry_run or not migration.plans:
            return migration
        with repairs.writing(store, lineup.settings.checkpoint) as writer:
            if writer.head != head:  # a service was still committing
                manifest, migration = carried(writer.head)
            summary = "; ".join(f"{name}: {plan.summary}" for name, plan in migration.plans.items())
            snapshot = workers.snapshot(writer.head, list(migration.plans))
            commit = repairs.commit_change(writer, manifest, "migration", summary, snapshot)
        return replace(migration, commit=commit.sequence)
    finally:
        workers.stop()
        if source:
            source.stop()


def _carried(head: Manifest, store: Store, workers: Workers, sample: Sample) -> tuple[Manifest, Migration]:
    """Leaves each changed model's new state on the node."""
    manifest, plans = head, {}
    for name, account in head.accounts.items():
        if not account.model:
            continue
        held = workers.build(name)
        plan = fit_again(held, account.model, store.parts(head, name), sample)
        if not plan.is_needed:
            continue
        plans[name] = plan
        manifest = manifest.with_account(name, definition=held.spec.definition, recent_skips=(0, 0))
        if _labels(held.bound) != _labels(account.model):  # its loss is then another quantity
            unscored: dict[str, object] = {"scores": {}, "recent_scores": {}, "overall_scores": {}, "metric_names": ()}
            manifest = manifest.with_account(name, baseline=None, loss_level=None, **unscored)
            if name == head.name:
                drift = head.drift.model_copy(update={"detector": Cusum()})
                manifest = manifest.model_copy(update={"scores_since": head.sequence + 1, "drift": drift})
    for name in (name for name in head.challengers if name in plans or head.name in plans):
        manifest = manifest.with_account(name, comparison=None)
    return manifest, Migration(plans)


def _labels(record: ModelRecord | None) -> list[list[str]]:
    return sorted(rest for _, *rest in record.fingerprint.get(LABELS, [])) if record else []


def _on_one_worker(lineup: Lineup) -> Lineup:
    """One node is enough, and finds room beside a service that is running."""
    cluster = {"cluster": lineup.settings.cluster.model_copy(update={"workers": 1})}
    return Lineup(
        {name: replace(spec, settings=spec.settings.model_copy(update=cluster)) for name, spec in lineup.items()}
    )
