"""Commits that an operator makes: a rollback, a promotion, and the adoption of a new stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamfit.config.settings import CheckpointSettings
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.store import signals
from streamfit.store.changes import Change, ChangeKind, Exclusion, Replay
from streamfit.store.fingerprint import INPUTS, LABELS
from streamfit.store.manifest import DamagedCommit, Manifest, Rows
from streamfit.store.reader import Store
from streamfit.store.writer import Snapshot, Writer


def roll_back(store: Store, settings: CheckpointSettings, sequence: int) -> Manifest:
    """Restores a commit's models and keeps the stream's position, so the rows since then count as skipped."""
    sound_commit(store, sequence)  # a command that is refused leaves a running service alone
    if advice := _of_waiting(store, store.head(), sequence):
        raise ConfigError(f"Some waiting events are damaged, and a rollback would keep them. {advice}")
    with writing(store, settings) as writer:
        head, target = writer.head, sound_commit(store, sequence)
        is_ahead = target.position.generation == head.position.generation and (
            target.position.next_batch > head.position.next_batch
        )
        # What the restored model has learned is not left out any more.
        exclusions = tuple(
            each for each in head.exclusions if each in target.exclusions or each.until > target.position.next_batch
        )
        if is_ahead:  # it is from before a replay, whose remaining batches it would learn twice
            restored = rewound(head, target, exclusions)
        else:
            undone = max(head.rows.trained - target.rows.trained, -head.rows.skipped)
            update = {
                **_models_of(target, head),
                "exclusions": exclusions,
                "rows": head.rows + Rows(trained=-undone, skipped=undone),
                "drift": head.drift.model_copy(update={"detector": target.drift.detector}),
            }
            restored = head.model_copy(update=update).counting_as(head)
        restored = restored.model_copy(update={"last_rollback": head.sequence + 1})
        return commit_change(writer, restored, "rollback", f"to commit {sequence}")


def rewound(head: Manifest, target: Manifest, exclusions: tuple[Exclusion, ...]) -> Manifest:
    """`target` with its position and totals, and a replay of whatever had been read beyond it."""
    first, until = target.position.next_batch, head.replay.until if head.replay else head.position.next_batch
    rows_read = head.replay.rows_read if head.replay else head.rows.read
    update = {key: getattr(head, key) for key in ("sequence", "changes", "last_rollback", "scores_since")}
    update |= _models_of(target, head) | {"exclusions": exclusions}
    update["replay"] = Replay(first=first, until=until, rows_read=rows_read) if first < until else None
    return target.model_copy(update=update).counting_as(head)


def promote(store: Store, settings: CheckpointSettings, name: str) -> Manifest:
    """Makes a challenger the champion, while no service runs."""
    store.head().with_champion(name)
    with writing(store, settings) as writer:
        head = writer.head
        if head.name == name:
            return head
        return commit_change(writer, head.with_champion(name), "promotion", f"{name} replaces {head.name}")


def commit_change(
    writer: Writer, changed: Manifest, kind: ChangeKind, summary: str, state: Snapshot | None = None
) -> Manifest:
    """Commits what an operator has made of the writer's head."""
    if kind != "promotion" and changed.name != writer.head.name:
        summary += f", with {changed.name} as the champion"
    change = Change(kind=kind, summary=summary, batches=(writer.head.position.next_batch, changed.position.next_batch))
    update = {"kind": kind, "batch_rows": Rows(), "batch_count": 0}
    return writer.commit(changed.with_changes(change).model_copy(update=update), state)


def _models_of(target: Manifest, head: Manifest) -> dict[str, Any]:
    fields = target.own_fields() | {"challengers": target.challengers}
    if head.model and target.model and INPUTS not in target.model.fingerprint:  # an early release did not record them
        columns = {group: each for group, each in head.model.fingerprint.items() if group in (INPUTS, LABELS)}
        fields["model"] = target.model.model_copy(update={"fingerprint": columns | target.model.fingerprint})
    return fields


def adopt(store: Store, settings: CheckpointSettings) -> Manifest:
    """Keeps the model and forgets the stream, with any events that wait. The next run has a new Spark checkpoint."""
    if not store.head().sequence:
        raise ConfigError(f"There is no commit under {store.root.uri}, so there is no model to keep.")
    with writing(store, settings) as writer:
        position = Position(generation=writer.head.position.generation + 1)
        update = {"kind": "adoption", "position": position, "batch_rows": Rows(), "decoded_fields": None}
        update |= {"batch_count": 0, "replay": None, "exclusions": ()}
        # After the commit, a new run may already have added its own.
        old_streams = [f"{folder}/{name}" for folder in ("spark", "ranges") for name in store.root.names(folder)]
        head = writer.head
        head = head.model_copy(update={"rows": head.rows + Rows(skipped=head.rows.waiting, waiting=-head.rows.waiting)})
        manifest = writer.commit(head.model_copy(update=update | {"join": None}).counting_as(head))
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
            sound_commit(store, earlier.sequence)
        except ConfigError:
            continue
        if advice := _of_waiting(store, head, earlier.sequence):
            return f"{error} {advice}"
        return (
            f"{error} It was not loaded. The last sound commit is {earlier.sequence}; going back to it loses the "
            f"{head.rows.trained - earlier.rows.trained:,} rows trained since"
            f"{_spell_batches(earlier.position, head.position)}. "
            f"`streamfit rollback JOB --to {earlier.sequence}` accepts that loss, and `--replay` trains them again."
        )
    if advice := _of_waiting(store, head, None):
        return f"{error} No earlier commit is sound. {advice}"
    return f"{error} It was not loaded, and no earlier commit is sound. Restore the checkpoint from a backup."


def _of_waiting(store: Store, head: Manifest, sound: int | None) -> str:
    """The ways on if a file of the head's waiting events is damaged."""
    try:
        store.verify_waiting(head)
    except DamagedCommit:
        replay = f"`streamfit rollback JOB --to {sound} --replay` reads the waiting events again. " * bool(sound)
        return f"{replay}`streamfit adopt JOB` keeps the model, skips them and starts the stream afresh."
    return ""


def _spell_batches(earlier: Position, head: Position) -> str:
    if head.batch is None:
        return ""
    after = f" after {earlier.batch}" if earlier.generation == head.generation and earlier.batch is not None else ""
    return f", in the batches{after} up to {head.batch}" + (f" of {head.source}" if head.source else "")


def sound_commit(store: Store, sequence: int) -> Manifest:
    """Returns a kept commit that holds a whole model, or raises ConfigError."""
    kept = store.sequences()
    if sequence not in kept:
        raise ConfigError(f"Commit {sequence} is not kept. These are: {', '.join(map(str, kept)) or 'none'}.")
    manifest = store.manifest(sequence)
    store.verify(manifest)
    if not manifest.parts:
        raise ConfigError(f"Commit {sequence} is from before the first step, so it holds no model.")
    return manifest


@contextmanager
def writing(store: Store, settings: CheckpointSettings) -> Iterator[Writer]:
    """Claims a fencing token, so a service that is still running stops committing and exits."""
    writer = Writer(store, settings)
    try:
        yield writer
    finally:
        signals.mark_ended(store, writer.epoch)
