"""What a source hands to the engine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamfit.ingest.routing import BatchRouting, Key, SplitReport
from streamfit.protocol.errors import InputError
from streamfit.protocol.ranges import Position
from streamfit.protocol.schema import Fields
from streamfit.protocol.splits import SparkPartition, WholeFile
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import Names

NOTHING_COMMITTED = "Nothing was committed, so the corrected job will read this batch."


class Batch:
    """The plan for one attempt at a micro-batch. Its defaults suit splits that are Spark's partitions."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.own_rejects = SplitReport(())
        """Input that planning found to be unusable, such as a file that has gone."""
        self.commits_when_empty = True
        """False for a DStream's batch, whose number is a time and need not be recorded."""
        self.passed_over: list[str] = []
        """Files of the logged range that are not read."""
        self.lost_offsets = 0
        self.decoded_fields: Fields | None = None
        self.transform: str | None = None
        """The name of the user's function that the rows go through."""
        self.may_be_void = False
        """Whether `send` can leave `is_void` set, as it can under a transform."""
        self.is_void = False
        """Whether the rows of the last `send` must be thrown away, and sent again after `revise`."""
        self.count_lost: Callable[[Mapping[Key, SplitReport]], int] = lambda splits: 0
        """Counts the offsets that were deleted after planning and before reading."""

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        """The columns on offer; empty if no record tells. Asked only until the model has trained.

        `extended` adds those that are not in the records, such as partition columns. They are left out at first
        because a model that takes all columns would take them too.
        """
        raise NotImplementedError

    def message_column(self, name: str) -> str | None:
        """The column to ask for to get a message's own `key` or `timestamp`. None if there is no such thing."""
        return None

    def admit_new_columns(self) -> None:
        """Gives a transform the columns that have appeared since its own were settled, even before it reads them."""

    def send(self, routing: BatchRouting) -> None:
        """Runs the Spark job that sends the rows of every split to the nodes, and reports each split."""
        raise NotImplementedError

    def revise(self, timeout: float) -> None:
        """Changes the plan after a `send` that left `is_void` set, or raises if no change would help."""

    def order(self) -> Iterator[Key]:
        """The smallest keys, rising, as far as they are known now. The rest are trained after Spark's job."""
        return ((0, partition) for partition in itertools.count())

    def require_complete(self, splits: Mapping[Key, SplitReport]) -> None:
        """Raises if Spark passed over input without a word."""
        self.lost_offsets += self.count_lost(splits)

    def files_rejected_whole(self, splits: Mapping[Key, SplitReport]) -> list[str]:
        return []

    def describe(self) -> str:
        """Names the batch's whole input."""
        return self.position.spelled(most_files=None)

    def origin(self, place: Any, position: int | None, splits: Mapping[Key, SplitReport]) -> str:
        where = place.uri if isinstance(place, WholeFile) else place
        if isinstance(place, SparkPartition):
            where = f"batch {self.position.batch}, partition {place.number}"
        return str(where) if position is None else f"{where}, row {position + 1}"


class EmptyBatch(Batch):
    """Moves the position on, and reads nothing."""

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        return []

    def send(self, routing: BatchRouting) -> None:
        pass


@dataclass(frozen=True, eq=False)
class PendingBatch:
    """A micro-batch of which nothing has been read yet."""

    plan: Callable[[Manifest], Batch | None]
    """Plans an attempt from the model before it. None means that the model has the batch already."""
    range: Position | None = None
    """Its input, if that can be read again after Spark's callback has returned."""


def require_labels(fields: Sequence[Column], labels: Sequence[str]) -> None:
    """Raises InputError unless the source's columns, if any are known, have every label."""
    if fields and (lacking := Names(each.name for each in fields).lacking([Column(each, "string") for each in labels])):
        raise InputError(f"For `label`, the source has {lacking}. {NOTHING_COMMITTED}")


def for_source(head: Manifest, source: str | None) -> Manifest:
    """The account as a batch of that source sees it. The types in the history say nothing of the live source's."""
    is_another = head.position.backfill is not None and head.position.source != source
    return head.model_copy(update={"decoded_fields": None}) if is_another else head
