"""What a feed hands to the driver."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamfit.ingest.routing import BatchRouting, Key, SplitReport
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.schema import Fields
from streamfit.protocol.splits import SparkPartition, WholeFile
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.records.contract import Column


class Batch:
    """The plan for one attempt at a micro-batch. Its defaults suit splits that are Spark's partitions."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.own_rejects = SplitReport(())
        """Input that planning found to be unusable, such as a file that has gone."""
        self.lost_offsets = 0
        self.decoded_fields: Fields | None = None
        self.is_void = False
        """Whether the rows of the last `stage` must be thrown away, and staged again after `revise`."""
        self.count_lost: Callable[[Mapping[Key, SplitReport]], int] = lambda seals: 0
        """Counts the offsets that were deleted after planning and before reading."""

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        """The columns on offer; empty if no record tells. Asked only until the model has trained.

        `extended` adds those that are not in the records, such as partition columns. They are left out at first
        because a model that takes all columns would take them too.
        """
        raise NotImplementedError

    def stage(self, table: BatchRouting) -> None:
        """Runs the Spark job that deals and seals every split."""
        raise NotImplementedError

    def revise(self, timeout: float) -> None:
        """Changes the plan after a `stage` that left `is_void` set, or raises if no change would help."""

    def order(self) -> Iterator[Key]:
        """The smallest keys, rising, as far as they are known now. The rest are trained after Spark's job."""
        return ((0, partition) for partition in itertools.count())

    def require_complete(self, seals: Mapping[Key, SplitReport]) -> None:
        """Raises if Spark passed over input without a word."""
        self.lost_offsets += self.count_lost(seals)

    def describe(self) -> str:
        """The input as a whole."""
        return self.position.spelled()

    def origin(self, place: Any, position: int | None, seals: Mapping[Key, SplitReport]) -> str:
        where = place.uri if isinstance(place, WholeFile) else place
        if isinstance(place, SparkPartition):
            where = f"batch {self.position.batch}, partition {place.number}"
        return str(where) if position is None else f"{where}, row {position + 1}"


@dataclass(frozen=True)
class PendingBatch:
    """A micro-batch as Spark announces it, before anything is read."""

    number: int
    plan: Callable[[Manifest], Batch]
    consecutive: bool = True
    """False for a DStream, whose numbers are times, and whose empty batches leave no trace."""
    skip: Callable[[], None] = lambda: None

    @property
    def commits_when_empty(self) -> bool:
        return self.consecutive

    def is_in(self, committed: Position) -> bool:
        expected = 0 if committed.batch is None else committed.batch + 1
        if self.consecutive and self.number not in (expected - 1, expected):
            raise ConfigError(
                f"Spark offers batch {self.number}, but the model needs batch {expected} next, so Spark's "
                "checkpoint and the model's do not belong together. `streamfit adopt` keeps the model and "
                "starts the stream afresh."
            )
        return self.number < expected
