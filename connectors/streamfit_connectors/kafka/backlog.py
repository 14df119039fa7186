"""Tells a partition's readable records from its transaction markers, aborted records and gaps.

It needs only the headers of record batches, so it works whatever compression the producer chose.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kafka.errors import UnsupportedCodecError
from kafka.record.memory_records import MemoryRecords

_HAS_DELETE_HORIZON = 0x40


@dataclass
class Backlog:
    """The offsets from `position` to `end`, of which more is known after each `read`."""

    position: int
    end: int
    readable: int = 0
    oldest_ms: int | None = None
    """The timestamp of the first readable record, if one has been seen and has one."""
    bytes_read: int = 0

    @property
    def records(self) -> int:
        """Offsets that have not been looked at count as records."""
        return self.readable + max(self.end - self.position, 0)

    @property
    def undecided(self) -> bool:
        """Whether it is still unknown if any readable record remains."""
        return not self.readable and self.position < self.end

    def read(self, data: bytes, aborted: Iterable[tuple[int, int]]) -> bool:
        """Takes a fetch from `position`, with its aborted transactions as (producer id, first offset).

        Returns whether `position` moved.
        """
        before = self.position
        upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
        aborting: set[int] = set()
        batches = MemoryRecords(data)
        self.bytes_read += len(data)
        while self.position < self.end and (batch := batches.next_batch()) is not None:
            if batch.magic < 2:
                self._count_legacy(batch)
                continue
            while upcoming and upcoming[-1][1] <= batch.last_offset:
                aborting.add(upcoming.pop()[0])
            if batch.is_control_batch:
                aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                self._count(batch)
            self.position = max(self.position, batch.next_offset)
        return self.position > before

    def _count(self, batch: Any) -> None:
        if batch.base_offset >= self.end or batch.last_offset < self.position or not batch.records_count:
            return
        if self.readable:
            self.readable += batch.records_count
            return
        try:
            for index, record in enumerate(batch):
                if record.offset >= self.position:
                    self._found(batch.records_count - index, record.timestamp)
                    return
        except UnsupportedCodecError:
            # The first timestamp is not a record's when the broker stamps records, or after compaction.
            rewritten = batch.timestamp_type or batch.attributes & _HAS_DELETE_HORIZON
            count = min(batch.records_count, batch.next_offset - self.position)
            self._found(count, batch.max_timestamp if rewritten else batch.first_timestamp)

    def _count_legacy(self, batch: Any) -> None:
        """Formats from before Kafka 0.11 have no transactions, and no header that counts their records."""
        for record in batch:
            if self.position <= record.offset < self.end:
                self._found(1, record.timestamp)
            self.position = max(self.position, record.offset + 1)

    def _found(self, count: int, timestamp: int | None) -> None:
        if not self.readable and timestamp is not None and timestamp >= 0:
            self.oldest_ms = timestamp
        self.readable += count
