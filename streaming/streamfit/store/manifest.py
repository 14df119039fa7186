"""A commit: one JSON file that names everything else."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from typing import Any, Literal

from pydantic import Field, ValidationError

from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.protocol.training import BASE
from streamfit.store.changes import CHANGES_KEPT, Change, Exclusion, Replay, RolledBack
from streamfit.store.deltas import chain
from streamfit.store.layout import Entry
from streamfit.store.waiting import JoinState
from streamfit.store.watches import (
    BaselineWatch,
    Comparison,
    Cusum,
    Differences,
    Drift,
    LossLevel,
    RecentRejects,
    Record,
)

FORMAT_VERSION = 3
"""The version of every new commit, and the newest that can be read."""
CAUSE = "cause:"
"""Starts the key of a reject cause in `Manifest.counters`."""
LABELS = "labels:"
"""The same for a source of labels, whose name and count follow. Its position is stored under this and its name."""

SOURCE, CHAMPION = "source", "champion"
"""The keys under which a job's position and its champion are stored. A challenger is stored under its name."""


class Part(Record):
    """A file of tensors that a commit names."""

    file: str = Field(pattern=r"^parts/[0-9][^/]*$")
    """Retention deletes it, so it may lie nowhere else."""
    size: int
    sha256: str


class Rows(Record):
    """Counts of records by their outcome."""

    trained: int = 0
    rejected: int = 0
    skipped: int = 0
    waiting: int = 0
    """For their labels. In one batch's share it is the change, which may be below zero."""

    @property
    def read(self) -> int:
        return self.trained + self.rejected + self.skipped + self.waiting

    def __add__(self, other: Rows) -> Rows:
        return Rows(**{outcome: count + getattr(other, outcome) for outcome, count in self})


class ModelRecord(Record):
    """What a commit knows of its model, apart from the tensors."""

    fields: dict[str, str]
    """The columns that the model was first offered, after any transform."""
    features: dict[str, Any] | None = None
    """`Features.to_json`, if the builder takes them."""
    fingerprint: dict[str, list[list[str]]]
    """Which column has which place, and the order of its classes."""
    layout: tuple[Entry, ...] = ()
    """What each tensor belongs to. It is empty if the parts were written in format 1 or 2, by position."""
    xla: bool | None = None


class ModelAccount(Record):
    """One model's share of a commit, all of which goes back with it in a rollback."""

    name: str = BASE
    definition: str = ""
    """As `ModelSpec.definition`."""
    lineage: str = ""
    """Names its predictions among those that wait for labels. Unlike `name`, no other model ever has it."""
    steps: int = 0
    recent_skips: tuple[float, float] = (0, 0)
    """Steps dropped and steps tried, both fading with each new step."""
    scores: dict[str, float] = {}
    """Of the last batch that trained."""
    recent_scores: dict[str, float] = {}
    overall_scores: dict[str, float] = {}
    metric_names: tuple[str, ...] = ()
    """All the model's metrics. The scores leave out those that are not finite."""
    id_tables: dict[str, dict[str, int]] = {}
    """Each `IdEmbedding`'s size and capacity, and its admissions, evictions and expirations so far."""
    baseline: BaselineWatch | None = None
    loss_level: LossLevel | None = None
    model: ModelRecord | None = None
    parts: dict[str, Part] = {}
    """Empty until the first step."""

    @property
    def weights_sha256(self) -> str | None:
        """The hash of the weights' file. With deltas it is the hash of their hashes, so no table need be read."""
        hashes = [self.parts[name].sha256 for name in chain(self.parts, "model")]
        return hashlib.sha256("".join(hashes).encode()).hexdigest() if len(hashes) > 1 else next(iter(hashes), None)

    def own_fields(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ModelAccount.model_fields}

    def standing(self) -> dict[str, Any]:
        """The model's entry under `models` in `status --json`."""
        keys = ("steps", "scores", "recent_scores", "overall_scores", "weights_sha256")
        return {"role": CHAMPION, **{key: getattr(self, key) for key in keys}}


class Challenger(ModelAccount):
    """A model that learns beside the champion, and is not published."""

    comparison: Comparison | None = None
    """None until both have scored the same rows, and if their losses are not of one kind."""
    retired: str | None = None
    """Why it has stopped learning. It then has no parts."""

    def standing(self) -> dict[str, Any]:
        judged = self.comparison.judged if self.comparison else Differences()
        return super().standing() | {
            "role": "retired" if self.retired else "challenger",
            "reason": self.retired,
            "difference": judged.mean if judged.blocks else None,
            "bound": self.comparison and self.comparison.bound,
            "compared_rows": round(judged.rows),
        }


class Manifest(ModelAccount):
    """One commit: the position in the stream, the totals, and the models. Its own account is the champion's."""

    format_version: int = FORMAT_VERSION
    sequence: int = 0
    parent: int | None = None
    kind: Literal["batch", "rollback", "adoption", "replay", "migration", "promotion"] = "batch"
    epoch: int = 0
    time: float = 0

    position: Position = Position()
    backfilled: str | None = None
    """The directory of history that has been trained to its end."""
    batches: int = 0
    batch_count: int | None = None
    rows: Rows = Rows()
    batch_rows: Rows = Rows()
    """Like `batch_count`, this commit's share."""
    causes: dict[str, int] = {}
    """Rejected records by cause, in all."""
    recent_rejects: RecentRejects | None = None
    """None where an earlier release wrote the commit."""
    lost_offsets: int = 0
    held_batches: int = 0
    one_class_batches: int = 0
    drift: Drift = Drift()
    join: JoinState | None = None
    """None unless the job has late labels."""
    challengers: dict[str, Challenger] = {}

    changes: tuple[Change, ...] = ()
    """The latest ones, oldest first."""
    last_rollback: int = 0
    """The sequence of the latest rollback. A version that was published before it must be replaced."""
    scores_since: int = 0
    """The sequence of the latest replay or change of labels. The gate holds no earlier version against this model."""
    rolled_back: RolledBack = RolledBack()
    replay: Replay | None = None
    exclusions: tuple[Exclusion, ...] = ()

    decoded_fields: dict[str, str] | None = None
    """The columns that a transform is given."""
    transform: str | None = None
    """The function that the model's last rows went through."""
    rejects: str | None = None

    @property
    def accounts(self) -> dict[str, ModelAccount]:
        """Every model by its name, the champion first."""
        return {self.name: self, **self.challengers}

    @property
    def catch_up(self) -> tuple[str, float] | None:
        """The replay or the backfill that is under way, and the share of it that is done."""
        if replay := self.replay:
            return "replay", (self.position.next_batch - replay.first) / (replay.until - replay.first)
        if (left := self.position.backfill) and left.files_left:
            return "backfill", left.bytes_done / max(left.bytes_done + left.bytes_left, 1)
        return None

    @property
    def waiting_files(self) -> set[str]:
        return {each.file for each in self.join.files()} if self.join else set()

    def with_account(self, name: str, **update: Any) -> Manifest:
        if name == self.name:
            return self.model_copy(update=update)
        changed = (self.challengers.get(name) or Challenger(name=name)).model_copy(update=update)
        return self.model_copy(update={"challengers": self.challengers | {name: changed}})

    def with_champion(self, name: str) -> Manifest:
        """The same commit with that model as its champion. Raises ConfigError if it has no state."""
        if name == self.name:
            return self
        if not (chosen := self.challengers.get(name)) or not chosen.model:
            others = ", ".join(each.name for each in self.challengers.values() if each.model) or "none"
            why = (
                f"was retired: {chosen.retired}"
                if chosen and chosen.retired
                else "has not been trained: it joins when `train` next starts"
            )
            raise ConfigError(f"The challenger {name!r} {why.rstrip('.')}. Those that are learning: {others}.")
        rest = {key: each.model_copy(update={"comparison": None}) for key, each in self.challengers.items()}
        del rest[name]
        challengers = {self.name: Challenger(**self.own_fields()), **rest}
        drift = self.drift.model_copy(update={"detector": Cusum()})
        return self.model_copy(update=chosen.own_fields() | {"challengers": challengers, "drift": drift}).counting_as(
            self
        )

    def with_changes(self, *changes: Change) -> Manifest:
        """Notes changes that the successor of this commit makes."""
        stamp = {"commit": self.sequence + 1, "time": time.time()}
        listed = (*self.changes, *(each.model_copy(update=stamp) for each in changes))
        return self.model_copy(update={"changes": listed[-CHANGES_KEPT:]})

    def counters(self) -> Counter[str]:
        """The totals as they were when each batch was first committed. Unlike the totals, they never fall."""
        back = self.rolled_back
        counts = self._totals()
        for further in ({"trained": back.rows, "skipped": -back.rows, "steps": back.steps}, back.others):
            counts.update(further)
        return counts

    def counting_as(self, earlier: Manifest) -> Manifest:
        """The same commit, with the counters of `earlier`."""
        gaps = earlier.counters()
        gaps.subtract(self._totals())
        rows, steps = gaps.pop("trained"), gaps.pop("steps")
        gaps["skipped"] += rows
        others = {key: gap for key, gap in gaps.items() if gap}
        return self.model_copy(update={"rolled_back": RolledBack(rows=rows, steps=steps, others=others)})

    def _totals(self) -> Counter[str]:
        totals = {
            key: getattr(self, key) for key in ("steps", "batches", "lost_offsets", "held_batches", "one_class_batches")
        }
        for name, state in self.join.labels.items() if self.join else ():
            totals |= {f"{LABELS}{name}:{key}": count for key, count in state.counts.items()}
        causes = {CAUSE + cause: count for cause, count in self.causes.items()}
        return Counter(
            self.rows.model_dump(exclude={"waiting"}) | totals | causes | {"drift_alarms": self.drift.alarms}
        )

    def to_bytes(self) -> bytes:
        """The stored form, which keys the position by its source and each model's state by its role or name."""
        record: dict[str, Any] = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        champion = {key: record.pop(key) for key in (*ModelAccount.model_fields, "held_batches", "drift")}
        models = {CHAMPION: champion, **record.pop("challengers")}
        for state in models.values():
            state |= state.pop("model") or {}
        labels = {LABELS + name: each for name, each in record["position"].pop("labels").items()}
        record |= {"positions": {SOURCE: record.pop("position"), **labels}, "models": models}
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> Manifest:
        try:
            record = json.loads(data)
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise ConfigError(
                    f"{place} has checkpoint format version {version}, and this streamfit reads up to "
                    f"{FORMAT_VERSION}. Upgrade streamfit."
                )
            return cls.model_validate(_flattened(record, place) if version >= 3 else record)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCommit(f"{place} is damaged ({_reason(error)}).") from None

    def status(self) -> dict[str, Any]:
        """What `streamfit status --json` prints."""
        return {
            "format_version": self.format_version,
            "commit": self.sequence or None,
            "time": self.time or None,
            "batches": self.batches,
            "steps": self.steps,
            "rows": {"read": self.rows.read, **self.rows.model_dump()},
            "reject_causes": self.causes,
            "labels": {name: each.status() for name, each in self.join.labels.items()} if self.join else {},
            "scored": self.join and self.join.scored,
            "scores": self.scores,
            "recent_scores": self.recent_scores,
            "overall_scores": self.overall_scores,
            "id_tables": self.id_tables,
            "held_batches": self.held_batches,
            "one_class_batches": self.one_class_batches,
            "drift_alarms": self.drift.alarms,
            "weights_sha256": self.weights_sha256,
            "champion": self.name,
            "models": {name: each.standing() for name, each in self.accounts.items()},
            "catch_up": self.catch_up and dict(zip(("kind", "done"), self.catch_up, strict=True)),
            "excluded": [each.text for each in self.exclusions],
            "changes": [each.model_dump(exclude={"batches"}) for each in self.changes],
        }

    def history_entry(self) -> dict[str, Any]:
        """What `streamfit history --json` prints of it."""
        own = [each.model_dump(exclude={"batches"}) for each in self.changes if each.commit == self.sequence]
        return self.status() | {"kind": self.kind, "source": self.position.model_dump(), "changes": own}


def _flattened(record: dict[str, Any], place: str) -> dict[str, Any]:
    positions = record["positions"]
    labels = {name.removeprefix(LABELS): each for name, each in positions.items() if name.startswith(LABELS)}
    if others := sorted(
        name for name in positions if name != SOURCE and not name.startswith(LABELS)
    ):  # the next commit would drop them
        raise ConfigError(f"{place} has more sources than this streamfit can read: {others}. Upgrade streamfit.")
    models = {
        name: {**state, "model": state if "fields" in state else None} for name, state in record["models"].items()
    }
    return {**record, **models.pop(CHAMPION), "position": positions[SOURCE] | {"labels": labels}, "challengers": models}


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        finding = error.errors()[0]
        return f"{'.'.join(map(str, finding['loc']))}: {finding['msg']}"
    if isinstance(error, KeyError) and error.args != ("format_version",):
        return f"it has no {error}"
    return f"it is not JSON: {error}" if isinstance(error, ValueError) else "it has no format version"


class DamagedCommit(ConfigError):
    """A manifest cannot be parsed, or a part is not what its manifest says."""


NOTHING = Manifest()
"""Stands for the head of a store that has no commit."""
