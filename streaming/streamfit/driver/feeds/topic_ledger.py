"""Holds the model's Kafka offsets against the brokers: lag, deleted records and topics that were made anew."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamfit.checkpoints.manifest import Manifest, Position
from streamfit.driver.state import Lag
from streamfit.errors import ClusterError, ConfigError, InputError
from streamfit_connectors.kafka.broker import Broker
from streamfit_connectors.kafka.errors import BrokerError, BrokerRefused
from streamfit_connectors.kafka.offsets import Offsets, Partition, format_offsets, parse_offsets
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.spark.logs import QueryLog

log = logging.getLogger("streamfit")
_SKIP = 'on_data_loss = "skip" (failOnDataLoss=false on your own DataFrame) goes on, and counts them.'


def offsets_in(mark: Any) -> dict[Partition, int]:
    """A position's start or end is {"offsets": as Spark writes them, "topic_ids": by name}."""
    return parse_offsets(json.dumps(mark["offsets"])) if mark else {}


def _mark(offsets: Offsets, topic_ids: dict[str, str]) -> dict[str, Any]:
    return {"offsets": json.loads(format_offsets(offsets)), "topic_ids": topic_ids}


def _committed(head: Manifest, query: QueryLog) -> dict[Partition, int] | None:
    """None until Spark has chosen where to start."""
    if head.position.end:
        return offsets_in(head.position.end)
    return parse_offsets(first) if (first := query.first_offsets()) else None


def _recreated(head: Manifest, topic_ids: dict[str, str], subscription: Subscription) -> list[str]:
    known = head.position.end["topic_ids"] if head.position.end else {}
    topics = sorted(topic for topic, now in topic_ids.items() if known.get(topic, now) != now)
    if topics and not subscription.skips_lost:
        raise InputError(
            f"Topic {', '.join(topics)} was deleted and created again, so the model's offsets mean nothing in it. "
            "The model is kept: `streamfit adopt` lets it read the new topic from the start."
        )
    return topics


class TopicLedger:
    def __init__(self, subscription: Subscription, query: QueryLog, group: str | None) -> None:
        self._subscription = subscription
        self._query = query
        self._group = group
        self.source = f"Kafka topics {subscription.pattern or ', '.join(subscription.named_topics or ())}"

    def gauge(self) -> TopicGauge | None:
        if self._subscription.obstacle:
            log.warning("Lag cannot be measured: %s", self._subscription.obstacle)
            return None
        return TopicGauge(self._subscription, self._query, self._group)

    def check_start(self, head: Manifest, starting: Any = "earliest") -> None:
        if self._subscription.obstacle:
            return
        with self._broker() as broker:
            extents = broker.extents()
            _recreated(head, broker.topic_ids(), self._subscription)
        if absent := sorted(set(self._subscription.named_topics or ()) - {topic for topic, _ in extents}):
            raise ConfigError(f"The brokers have no topic {', '.join(absent)}. Create it, or correct `topics`.")
        if head.position.end and starting != "earliest":
            log.warning("`starting` is ignored, as the job goes on from its last commit.")
        elif isinstance(starting, dict):
            unnamed = [f"{topic} {number}" for topic, number in extents if number not in starting.get(topic, ())]
            if unnamed:
                raise ConfigError(f"`starting` must name every partition, and lacks {', '.join(unnamed)}.")

    def locate(self, position: Position, head: Manifest) -> tuple[Position, int]:
        """The batch's position with its offsets, and how many offsets in it are gone."""
        assert position.batch is not None
        start = _committed(head, self._query) or {}
        end = parse_offsets(self._query.end_offsets(position.batch)[0])
        topic_ids: dict[str, str] = {}
        lost = 0
        if not self._subscription.obstacle:
            with self._broker() as broker:
                topic_ids = broker.topic_ids()
                lost = self._count_lost(end, broker.lost(start))
            for topic in _recreated(head, topic_ids, self._subscription):
                passed = sum(min(start[key], end.get(key, 0)) for key in start if key[0] == topic)
                log.warning("Topic %s was created again. Spark skips its first %d offsets.", topic, passed)
                lost += passed
        return position.model_copy(update={"start": _mark(start, {}), "end": _mark(end, topic_ids)}), lost

    def _count_lost(self, end: Offsets, deleted: dict[Partition, range]) -> int:
        gone = {key: range(gap.start, min(gap.stop, end.get(key, 0))) for key, gap in deleted.items()}
        if not any(gone.values()):
            return 0
        named = "; ".join(
            f"{len(gap)} offsets of topic {topic}, partition {number} ({gap[0]} to {gap[-1]})"
            for (topic, number), gap in sorted((gone if self._subscription.skips_lost else deleted).items())
            if gap
        )
        if not self._subscription.skips_lost:
            raise InputError(f"Kafka deleted records before they were trained: {named}. {_SKIP}")
        log.warning("Skipping records that Kafka deleted before they were trained: %s.", named)
        return sum(map(len, gone.values()))

    @contextmanager
    def _broker(self) -> Iterator[Broker]:
        try:
            with Broker(self._subscription) as broker:
                yield broker
        except BrokerError as error:
            raise (ConfigError if isinstance(error, BrokerRefused) else ClusterError)(str(error)) from None


class TopicGauge:
    interval = 1.0

    def __init__(self, subscription: Subscription, query: QueryLog, group: str | None) -> None:
        self._subscription = subscription
        self._query = query
        self._group = group
        self._broker = Broker(subscription, timeout=5)
        self._mirrored: Any = None

    def measure(self, head: Manifest) -> Lag | None:
        if (committed := _committed(head, self._query)) is None:
            return None
        try:
            _recreated(head, self._broker.topic_ids(), self._subscription)
            partitions = self._broker.measure(committed)
            self._mirror(head, committed)
        except BrokerError as error:
            raise OSError(str(error)) from None
        if not partitions and not self._subscription.pattern:
            raise OSError("The brokers no longer have the topics.")
        stamps = [each.oldest_timestamp for each in partitions.values() if each.oldest_timestamp is not None]
        return Lag(min(stamps, default=None), partitions=partitions)

    def ignored_files(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._broker.close()

    def _mirror(self, head: Manifest, committed: Offsets) -> None:
        if self._group and head.position.end and committed != self._mirrored:
            try:
                self._broker.mirror(self._group, committed)
            except BrokerRefused as error:  # it is only for display, so training goes on
                log.warning("%s", error)
            self._mirrored = committed
