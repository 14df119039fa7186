"""Deals a split's rows evenly to the nodes, then seals it at the chief."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.cluster.transport import Client, Peer
from streamfit.ingest.heap import freeze_imports
from streamfit.protocol.schedule import first_row_of
from streamfit_connectors.records.contract import Column, Decoded, Reject

SAMPLE_PER_CAUSE = 100
_MOST_SPANS = 100
_TAIL_RECORDS = 1000
_BLOCK_OFFSETS = 50
Key = tuple[Any, ...]


@dataclass
class SplitReport:
    """The account of one split. Sorting by key gives the order of training."""

    key: Key
    attempt: int = 0
    rotation: int = 0
    rows: int = 0
    consumed: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    sample: list[dict[str, Any]] = field(default_factory=list)
    """Some rejects. Each has a `place`, which the feed can put into words with its position."""
    spans: list[list[int]] = field(default_factory=list)
    """Where positions are Kafka's offsets: the ranges of them that were read, each from its start to past its end."""
    tail: list[list[int]] = field(default_factory=list)
    """Where positions are Kafka's offsets: the last blocks of them, each as its number, its rows and its rejects."""
    supplied: list[str] = field(default_factory=list)
    """As `Decoded.supplied`."""

    def extend_tail(self, rows: np.ndarray, rejected: np.ndarray) -> None:
        """Takes the offsets of rows that were dealt, and of records that were rejected."""
        blocks = list(self.tail)
        for offsets, is_rejected in ((rows, False), (rejected, True)):
            numbers, counts = np.unique(offsets // _BLOCK_OFFSETS, return_counts=True)
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
                blocks.append([number, 0, count] if is_rejected else [number, count, 0])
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
        self.spans = np.stack([starts[np.append(0, widest + 1)], ends[np.append(widest, -1)]], axis=1).tolist()

    def account(self, run: Decoded, place: Any, positions: Sequence[int] | np.ndarray | None = None) -> None:
        """`positions` renumbers the run's records."""
        self.consumed += run.consumed
        self.supplied = sorted({*self.supplied, *run.supplied})
        for reject in run.rejects:
            if positions is not None and reject.position is not None:
                reject = replace(reject, position=int(positions[reject.position]))
            self.reject(reject, place)

    def reject(self, reject: Reject, place: Any) -> None:
        earlier = self.causes.get(str(reject.cause), 0)
        self.causes[str(reject.cause)] = earlier + reject.count
        if earlier < SAMPLE_PER_CAUSE or reject.position is None:
            self.sample.append(asdict(reject) | {"place": place})


def last_blocks(blocks: Iterable[Sequence[int]]) -> list[list[int]]:
    """Adds up the blocks that have one number, and keeps enough of the last ones for `max_reject_fraction`."""
    kept: list[list[int]] = []
    records = 0
    for number, rows, rejected in sorted(blocks, key=lambda block: -block[0]):
        if not kept or kept[-1][0] != number:
            if records >= _TAIL_RECORDS:
                break
            kept.append([number, 0, 0])
        kept[-1][1] += rows
        kept[-1][2] += rejected
        records += rows + rejected
    return kept[::-1]


@dataclass(frozen=True)
class BatchRouting:
    """Where a stage's rows go, and which columns they must have."""

    stage: str
    nodes: tuple[Peer, ...]
    columns: tuple[Column, ...]
    timeout: float

    @contextmanager
    def sender(self) -> Iterator[RowSender]:
        from pyspark import TaskContext

        task = TaskContext.get()
        clients = [Client(node) for node in self.nodes]
        try:
            yield RowSender(self, clients, task.taskAttemptId() if task else 0)
        finally:
            for client in clients:
                client.close()
        freeze_imports("dealing")


class RowSender:
    def __init__(self, table: BatchRouting, clients: Sequence[Client], attempt: int) -> None:
        self._table = table
        self._clients = clients
        self._attempt = attempt

    def open(self, key: Key, identity: object = None) -> SplitReport:
        """Splits start at different nodes, or many one-row splits would all go to the first."""
        rotation = zlib.crc32(repr(key if identity is None else identity).encode()) % max(len(self._clients), 1)
        return SplitReport(key, self._attempt, rotation)

    def send(self, split: SplitReport, rows: pa.RecordBatch) -> None:
        workers = len(self._clients)
        for rank, client in enumerate(self._clients):
            first = first_row_of(rank, split.rotation + split.rows, workers)
            if first < rows.num_rows:
                share = rows if workers == 1 else rows.take(np.arange(first, rows.num_rows, workers))
                address = {"stage": self._table.stage, "key": split.key, "attempt": split.attempt}
                client.put("put_rows", self._table.timeout, [share], **address)
        split.rows += rows.num_rows

    def seal(self, *splits: SplitReport) -> None:
        if splits and self._clients:
            seals = [vars(split) for split in splits]
            self._clients[0].call("seal", self._table.timeout, stage=self._table.stage, seals=seals)


def sender_of(table: BatchRouting | None) -> AbstractContextManager[RowSender]:
    """Without a table, as when a batch is only sampled, the accounts go nowhere."""
    return (table or BatchRouting("", (), (), 0)).sender()
