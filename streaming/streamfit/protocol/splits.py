"""What a task reports about each split that it has read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamfit_connectors.records.contract import Decoded, Reject

SAMPLE_PER_CAUSE = 100
_MOST_SPANS = 100
_TAIL_RECORDS = 1000
_BLOCK_OFFSETS = 50
Place = int | str
"""Names a split of a file by its number, or a Kafka partition or a whole file in words."""
Key = tuple[Place, ...]
"""Identifies a split's report. Sorting by it gives the order of training."""
ORIGIN = "_origin"
"""The column that says where a row came from: a struct of `place` and `position` within it."""


@dataclass(frozen=True)
class SparkPartition:
    """The place of rows that have no origin but the partition in which Spark held them."""

    number: int


@dataclass(frozen=True)
class WholeFile:
    """The place of a file that Spark was to read itself."""

    uri: str


RejectPlace = Place | SparkPartition | WholeFile


@dataclass(frozen=True, kw_only=True)
class RejectSample(Reject):
    """A reject and its place, which the source can put into words."""

    place: RejectPlace


class Span(NamedTuple):
    """The offsets from `start` up to `stop`, which is left out."""

    start: int
    stop: int


class Block(NamedTuple):
    """How many records in a fixed range of offsets became rows, and how many were rejected."""

    number: int
    rows: int
    rejected: int


@dataclass
class SplitReport:
    """What one task attempt read from one split, and what it rejected."""

    key: Key
    attempt: int = 0
    rotation: int = 0
    """The rank of the node that has the first row."""
    rows: int = 0
    consumed: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    sample: list[RejectSample] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """Where positions are Kafka's offsets: the ranges of them that were read."""
    tail: list[Block] = field(default_factory=list)
    """Where positions are Kafka's offsets: the last blocks of them."""
    supplied: list[str] = field(default_factory=list)
    """As `Decoded.supplied`."""

    def extend_tail(self, rows: np.ndarray, rejected: np.ndarray) -> None:
        """Takes the offsets of rows that were sent, and of records that were rejected."""
        blocks = list(self.tail)
        for offsets, is_rejected in ((rows, False), (rejected, True)):
            numbers, counts = np.unique(offsets // _BLOCK_OFFSETS, return_counts=True)
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
                blocks.append(Block(number, 0, count) if is_rejected else Block(number, count, 0))
        self.tail = last_blocks(blocks)

    def cover(self, positions: np.ndarray) -> None:
        """Adds positions to `spans`. Past a limit the smallest gaps are closed, as transactions leave many."""
        if not len(positions):
            return
        read = np.unique(positions)
        breaks = np.flatnonzero(np.diff(read) > 1)
        new = np.stack([read[np.append(0, breaks + 1)], read[np.append(breaks, -1)] + 1], axis=1)
        spans = np.concatenate([np.array(self.spans, np.int64).reshape(-1, 2), new])
        starts, ends = np.sort(spans[:, 0]), np.sort(spans[:, 1])
        gaps = starts[1:] - ends[:-1]
        widest = np.sort(np.argsort(-gaps, kind="stable")[: min(np.count_nonzero(gaps > 0), _MOST_SPANS - 1)])
        self.spans = list(map(Span, starts[np.append(0, widest + 1)].tolist(), ends[np.append(widest, -1)].tolist()))

    def account(self, run: Decoded, place: RejectPlace, positions: Sequence[int] | np.ndarray | None = None) -> None:
        """`positions` renumbers the run's records."""
        self.consumed += run.consumed
        self.supplied = sorted({*self.supplied, *run.supplied})
        for reject in run.rejects:
            if positions is not None and reject.position is not None:
                reject = replace(reject, position=int(positions[reject.position]))
            self.reject(reject, place)

    def reject(self, reject: Reject, place: RejectPlace) -> None:
        earlier = self.causes.get(str(reject.cause), 0)
        self.causes[str(reject.cause)] = earlier + reject.count
        if earlier < SAMPLE_PER_CAUSE or reject.position is None:
            self.sample.append(RejectSample(**vars(reject), place=place))


def last_blocks(blocks: Iterable[Block]) -> list[Block]:
    """Adds up the blocks that have one number, and keeps enough of the last ones for `max_reject_fraction`."""
    kept: list[list[int]] = []
    records = 0
    for number, rows, rejected in sorted(blocks, key=lambda block: -block.number):
        if not kept or kept[-1][0] != number:
            if records >= _TAIL_RECORDS:
                break
            kept.append([number, 0, 0])
        kept[-1][1] += rows
        kept[-1][2] += rejected
        records += rows + rejected
    return [Block(*each) for each in reversed(kept)]
