"""A commit: one JSON file that names everything else."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.store.deltas import chain
from streamfit.store.layout import Entry

FORMAT_VERSION = 3
"""The version of every new commit, and the newest that can be read."""
SOURCE, CHAMPION = "source", "champion"
"""The names under which a job's one position and its one model are stored."""
MODEL_KEYS = (
    *("steps", "recent_skips", "model", "parts"),
    *("scores", "recent_scores", "overall_scores", "metric_names", "loss_level", "baseline", "id_tables"),
)
"""The attributes of a manifest that go back with the model in a rollback."""
PATIENCE_STEPS = 1000
"""A new model starts far worse than the baseline, and gets this long to catch up."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Part(_Record):
    """A file of tensors that a commit names."""

    file: str = Field(pattern=r"^parts/[0-9][^/]*$")
    """Retention deletes it, so it may lie nowhere else."""
    size: int
    sha256: str


class Rows(_Record):
    """Counts of records by their outcome."""

    trained: int = 0
    rejected: int = 0
    skipped: int = 0

    @property
    def read(self) -> int:
        return self.trained + self.rejected + self.skipped

    def __add__(self, other: Rows) -> Rows:
        return Rows(**{outcome: count + getattr(other, outcome) for outcome, count in self})


class ModelRecord(_Record):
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


class LossLevel(_Record):
    """What the spike guard knows of recent batches' loss before training."""

    mean: float
    variance: float = 0
    """Of one row's loss, as judged from the batches' means."""
    rows: float = 0
    """The weight of these estimates, which fades."""
    pressure: float = 0
    """A count of the batches held back, which fades with each one that is let through."""


class Cusum(_Record):
    """The drift detector since its last restart."""

    seen: int = 0
    mean: float = 0
    variance: float = 0
    last: float = 0
    up: float = 0
    down: float = 0
    pending: tuple[float, float] = (0, 0)
    """The summed loss and the rows of an observation that is not yet whole."""


class Drift(_Record):
    """The drift detector's state and its alarms so far."""

    detector: Cusum = Cusum()
    alarms: int = 0
    rows_at_alarm: int | None = None
    """The rows that had been read at the last one."""


class RejectWindow(_Record):
    """The latest input, as runs of (read, rejected), oldest first."""

    runs: tuple[tuple[int, int], ...] = ()
    best: tuple[int, int] | None = None
    """The window that best shows how little the job can reject."""


class RecentRejects(_Record):
    """What the reject limit knows of recent input."""

    records: RejectWindow = RejectWindow()
    files: RejectWindow = RejectWindow()
    """Here a file counts as rejected if not even its records could be told apart."""


class BaselineWatch(_Record):
    """How the model's loss compares with that of predicting the label's running mean."""

    loss: float
    floor: float = 0
    """The lowest loss possible, which for some losses is below zero."""
    rows: float = 0
    """The weight of these estimates, which fades."""
    pending: tuple[float, float, int] = (0, 0, 0)
    """The summed loss, the rows and the steps of a block that is not yet whole."""
    worse_steps: int = 0
    """For how many steps the model has been far worse."""

    @property
    def is_far_worse(self) -> bool:
        return self.worse_steps >= PATIENCE_STEPS


class RolledBack(_Record):
    """What rollbacks have taken out of the model's totals, less what they have put back."""

    rows: int = 0
    steps: int = 0


class Manifest(_Record):
    """One commit: the position in the stream, the totals, and the model with the files of its tensors."""

    format_version: int = FORMAT_VERSION
    sequence: int = 0
    parent: int | None = None
    kind: Literal["batch", "rollback", "adoption"] = "batch"
    epoch: int = 0
    time: float = 0
    position: Position = Position()
    batches: int = 0
    steps: int = 0
    rows: Rows = Rows()
    batch_rows: Rows = Rows()
    causes: dict[str, int] = {}
    """Rejected records by cause, in all."""
    recent_rejects: RecentRejects | None = None
    """None where an earlier release wrote the commit."""
    lost_offsets: int = 0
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
    held_batches: int = 0
    drift: Drift = Drift()
    last_rollback: int = 0
    """The sequence of the latest rollback. A version that was published before it must be replaced."""
    rolled_back: RolledBack = RolledBack()
    decoded_fields: dict[str, str] | None = None
    """The columns that a transform is given."""
    transform: str | None = None
    """The function that the model's last rows went through."""
    model: ModelRecord | None = None
    parts: dict[str, Part] = {}
    """Empty until the first step."""
    rejects: str | None = None

    @property
    def weights_sha256(self) -> str | None:
        """The hash of the weights' file. With deltas it is the hash of their hashes, so no table need be read."""
        hashes = [self.parts[name].sha256 for name in chain(self.parts, "model")]
        return hashlib.sha256("".join(hashes).encode()).hexdigest() if len(hashes) > 1 else next(iter(hashes), None)

    def to_bytes(self) -> bytes:
        """The stored form, which keys the position by its source and the model's state by the model's name."""
        record: dict[str, Any] = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        state = {key: record.pop(key) for key in (*MODEL_KEYS, "held_batches", "drift")}
        state |= state.pop("model") or {}
        record |= {"positions": {SOURCE: record.pop("position")}, "models": {CHAMPION: state}}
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
        except (ValueError, KeyError, TypeError) as error:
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
            "scores": self.scores,
            "recent_scores": self.recent_scores,
            "overall_scores": self.overall_scores,
            "id_tables": self.id_tables,
            "held_batches": self.held_batches,
            "drift_alarms": self.drift.alarms,
            "weights_sha256": self.weights_sha256,
        }


def _flattened(record: dict[str, Any], place: str) -> dict[str, Any]:
    positions, models = record["positions"], record["models"]
    if others := sorted({*positions} - {SOURCE} | {*models} - {CHAMPION}):  # the next commit would drop them
        raise ConfigError(
            f"{place} has more sources or models than this streamfit can train: {others}. Upgrade streamfit."
        )
    state = models[CHAMPION]
    return {**record, **state, "position": positions[SOURCE], "model": state if "fields" in state else None}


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
