"""Commits that an operator makes: a rollback, and the adoption of a new stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from streamfit.config.settings import CheckpointSettings
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.store import signals
from streamfit.store.fingerprint import INPUTS, LABELS
from streamfit.store.manifest import MODEL_KEYS, DamagedCommit, Manifest, RolledBack, Rows
from streamfit.store.reader import Store
from streamfit.store.writer import Writer


def roll_back(store: Store, settings: CheckpointSettings, sequence: int) -> Manifest:
    """Restores a commit's model and keeps the stream's position, so the rows since then count as skipped."""
    _sound(store, sequence)  # a command that is refused leaves a running service alone
    store.head()
    with _writing(store, settings) as writer:
        head, target = writer.head, _sound(store, sequence)
        undone = head.rows.trained - target.rows.trained
        update = {key: getattr(target, key) for key in MODEL_KEYS}
        update |= {
            "kind": "rollback",
            "rows": head.rows + Rows(trained=-undone, skipped=undone),
            "rolled_back": RolledBack(
                rows=head.rolled_back.rows + undone, steps=head.rolled_back.steps + head.steps - target.steps
            ),
            "batch_rows": Rows(),
            "drift": head.drift.model_copy(update={"detector": target.drift.detector}),
            "last_rollback": head.sequence + 1,
        }
        if head.model and target.model:  # an older commit may not record which column has which place
            columns = {group: each for group, each in head.model.fingerprint.items() if group in (INPUTS, LABELS)}
            update["model"] = target.model.model_copy(update={"fingerprint": columns | target.model.fingerprint})
        return writer.commit(head.model_copy(update=update))


def adopt(store: Store, settings: CheckpointSettings) -> Manifest:
    """Keeps the model and forgets the stream. The next run has a new Spark checkpoint."""
    if not store.head().sequence:
        raise ConfigError(f"There is no commit under {store.root.uri}, so there is no model to keep.")
    with _writing(store, settings) as writer:
        position = Position(generation=writer.head.position.generation + 1)
        update = {"kind": "adoption", "position": position, "batch_rows": Rows(), "decoded_fields": None}
        # After the commit, a new run may already have added its own.
        old_streams = [f"{folder}/{name}" for folder in ("spark", "ranges") for name in store.root.names(folder)]
        manifest = writer.commit(writer.head.model_copy(update=update))
        for name in old_streams:
            store.root.delete(name)
        return manifest


def explain_damage(store: Store, error: DamagedCommit) -> str:
    """Names the input that going back would lose, and the command that accepts the loss."""
    try:
        head = store.head()
    except DamagedCommit:
        return (
            f"{error} Restore that file from a backup. Failing that, delete it: a job with a `[source]` of files or "
            "Kafka then trains its batches again, and any other needs `streamfit adopt`."
        )
    history = store.history()
    for earlier in reversed(history[:-1]):
        try:
            _sound(store, earlier.sequence)
        except ConfigError:
            continue
        return (
            f"{error} It was not loaded. The last sound commit is {earlier.sequence}; going back to it loses the "
            f"{head.rows.trained - earlier.rows.trained:,} rows trained since"
            f"{_spell_batches(earlier.position, head.position)}. "
            f"`streamfit rollback JOB --to {earlier.sequence}` accepts that loss."
        )
    return f"{error} It was not loaded, and no earlier commit is sound. Restore the checkpoint from a backup."


def _spell_batches(earlier: Position, head: Position) -> str:
    if head.batch is None:
        return ""
    after = f" after {earlier.batch}" if earlier.generation == head.generation and earlier.batch is not None else ""
    return f", in the batches{after} up to {head.batch}" + (f" of {head.source}" if head.source else "")


def _sound(store: Store, sequence: int) -> Manifest:
    kept = store.sequences()
    if sequence not in kept:
        raise ConfigError(f"Commit {sequence} is not kept. These are: {', '.join(map(str, kept)) or 'none'}.")
    manifest = store.manifest(sequence)
    store.verify(manifest)
    if not manifest.parts:
        raise ConfigError(f"Commit {sequence} is from before the first step, so it holds no model.")
    return manifest


@contextmanager
def _writing(store: Store, settings: CheckpointSettings) -> Iterator[Writer]:
    """Claims a fencing token, so a service that is still running stops committing and exits."""
    writer = Writer(store, settings)
    try:
        yield writer
    finally:
        signals.mark_ended(store, writer.epoch)
