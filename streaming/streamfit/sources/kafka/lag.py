"""Measures Kafka's backlog, and mirrors the committed offsets to a consumer group."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping

from streamfit.observability.lag import Lag
from streamfit.protocol.ranges import Position
from streamfit.sources.kafka.ledger import TopicLedger
from streamfit_connectors.kafka.broker import Broker, PartitionLag
from streamfit_connectors.kafka.errors import BrokerError, BrokerRefused
from streamfit_connectors.kafka.offsets import Offsets, Partition

log = logging.getLogger("streamfit")


def lag_probe(ledger: TopicLedger, group: str | None) -> TopicLagProbe | None:
    if obstacle := ledger.subscription.obstacle:
        log.warning("Lag cannot be measured: %s", obstacle)
        return None
    return TopicLagProbe(ledger, group)


class TopicLagProbe:
    """Asks the brokers on a connection of its own, and tells the ledger how far each backlog reaches."""

    interval = 1.0

    def __init__(self, ledger: TopicLedger, group: str | None) -> None:
        self._ledger = ledger
        self._group = group
        self._arrivals: dict[Partition, tuple[int, float]] = {}
        """An offset of each partition, and a time by which the records before it had arrived."""
        self._broker = Broker(ledger.subscription, timeout=5)
        self._mirrored: Offsets | None = None

    def measure(self, head: Position) -> Lag | None:
        try:
            self._ledger.recreated(head, self._broker.topic_ids())
            if (committed := self._ledger.reached(head)) is None:
                return None
            partitions = self._broker.measure(committed)
            self._mirror(head, committed)
        except BrokerError as error:
            raise OSError(str(error)) from None
        if self._ledger.subscription.pattern:
            self._note_backlogs(committed, partitions)
            self._ledger.require_backlogs(head, partitions)
        elif not partitions:
            raise OSError("The brokers no longer have the topics.")
        self._arrivals = {
            key: self._arrival(key, committed.get(key, 0), lag) for key, lag in partitions.items() if lag.records
        }
        return Lag(min((when for _, when in self._arrivals.values()), default=None), partitions=partitions)

    def ignored_files(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._broker.close()

    def _note_backlogs(self, committed: Offsets, partitions: Mapping[Partition, PartitionLag]) -> None:
        for key, offset in self._ledger.backlogs.copy().items():
            if offset <= committed.get(key, 0) or (key in partitions and not partitions[key].records):
                self._ledger.backlogs.pop(key, None)
        self._ledger.backlogs |= {
            key: committed.get(key, 0) + lag.records for key, lag in partitions.items() if lag.records
        }

    def _arrival(self, key: Partition, position: int, lag: PartitionLag) -> tuple[int, float]:
        """A record whose timestamp cannot be read is at least as old as the first sight of its offset."""
        if lag.oldest_timestamp is not None:
            return position + 1, lag.oldest_timestamp
        known = self._arrivals.get(key)
        return known if known and position < known[0] else (position + lag.records, time.time())

    def _mirror(self, head: Position, committed: Offsets) -> None:
        if self._group and head.end and committed != self._mirrored:
            try:
                self._broker.mirror(self._group, committed)
            except BrokerRefused as error:  # it is only for display, so training goes on
                log.warning("%s", error)
            self._mirrored = committed
