"""What a commit records of the changes to a job's life: rollbacks, replays, migrations and promotions."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from streamfit.store.watches import Record

ChangeKind = Literal["rollback", "replay", "migration", "promotion", "retirement"]

CHANGES_KEPT = 20


class Change(Record):
    """One such change."""

    kind: ChangeKind
    summary: str
    commit: int = 0
    time: float = 0
    batches: tuple[int, int] | None = None
    """For a commit that holds no batch, the stream's next batch before it and after it."""


class Exclusion(Record):
    """Input that no replay trains: the batches from `first` up to `until`, or what matches within them."""

    text: str
    first: int = 0
    until: int
    glob: str | None = None
    source: str | None = None
    """The one directory that the glob is for, if it was written with that."""
    times_ms: tuple[int, int] | None = None
    """The first moment, and the one after the last."""

    def covers(self, batch: int | None) -> bool:
        return batch is not None and self.first <= batch < self.until

    @property
    def takes_whole_batches(self) -> bool:
        return not (self.glob or self.times_ms)


class Replay(Record):
    """A replay that has not caught up. It trains the batches from `first` up to `until`."""

    first: int
    until: int
    rows_read: int
    """Before it began. Those that it does not read again count as skipped at its end."""


class RolledBack(Record):
    """What rollbacks and replays have taken out of the totals, less what they have put back."""

    rows: int = 0
    """Moved from trained to skipped."""
    steps: int = 0
    others: dict[str, int] = Field(default_factory=dict)
    """By the keys of `Manifest.counters`."""
