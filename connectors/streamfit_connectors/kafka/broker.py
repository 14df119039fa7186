"""Asks the brokers how far a committed position is behind, and whether it is still valid."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, OffsetSpec, TopicPartition, errors
from kafka.admin import ConfigResource, OffsetTimestamp

from streamfit_connectors.kafka.backlog import CONSUMER_CONFIG, Backlog, scan, values_in
from streamfit_connectors.kafka.client import TimedClient
from streamfit_connectors.kafka.errors import BrokerRefused, BrokerUnreachable
from streamfit_connectors.kafka.offsets import Offsets, Partition
from streamfit_connectors.kafka.subscription import Subscription

T = TypeVar("T")

_GROUP_IN_USE = (errors.UnknownMemberIdError, errors.IllegalGenerationError, errors.RebalanceInProgressError)
_TRANSIENT = (
    errors.OffsetOutOfRangeError,  # retention moved between two requests
    errors.CorruptRecordError,  # Kafka marks it retriable, and kafka-python does not
    errors.UnknownError,  # a fault in the broker, or a code that is newer than kafka-python
)


@dataclass(frozen=True)
class PartitionLag:
    """How far the committed model is behind one Kafka partition."""

    records: int
    """Exactly 0 when nothing readable remains. In a long backlog, markers and aborted records count too."""
    oldest_timestamp: float | None
    """Of the next record to train, in seconds since the epoch. None when there is none, or its time is unknown."""
    headroom_records: int
    """How many offsets retention can delete before it reaches an untrained one."""
    headroom_seconds: float | None
    """Until the next record to train outlives retention.ms. None if that is never, or unknown."""

    def seconds(self, now: float) -> float:
        """The age of the next record to train."""
        return 0.0 if self.oldest_timestamp is None else max(now - self.oldest_timestamp, 0.0)


class Broker:
    """The cluster that a stream reads. For one thread at a time; connects when first used, and after any failure.

    Each call ends within `timeout` seconds, with its result, BrokerUnreachable or BrokerRefused. Partitions
    are looked up on each call, so new ones appear, and those of a topic that does not exist are left out.
    """

    def __init__(self, subscription: Subscription, timeout: float = 10.0) -> None:
        self._subscription = subscription
        self._timeout = timeout
        self._deadline = 0.0
        self._scanned: set[TopicPartition] = set()
        self._isolation = "read_committed" if subscription.read_committed else "read_uncommitted"
        # A request gets half the time, so that one frozen broker leaves some for another.
        config: dict[str, Any] = subscription.client_config() | {"request_timeout_ms": timeout * 500}
        self._admin = TimedClient(KafkaAdminClient, **config)
        self._consumer = TimedClient(KafkaConsumer, isolation_level=self._isolation, **config, **CONSUMER_CONFIG)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._admin.close()
        self._consumer.close()

    def measure(self, committed: Offsets) -> dict[Partition, PartitionLag]:
        """Each partition's lag behind `committed`. Partitions that it lacks count from their start."""

        def measure() -> dict[Partition, PartitionLag]:
            extents = self._ask(self._extents)
            retention = self._ask(lambda admin: _retention(admin, {topic for topic, _ in extents}))
            positions = {key: max(committed.get(key, 0), held.start) for key, held in extents.items()}
            backlogs = {TopicPartition(*key): Backlog(positions[key], held.stop) for key, held in extents.items()}
            self._scan(backlogs)
            return {
                key: _lag(backlogs[key], max(min(positions[key], held.stop) - held.start, 0), retention.get(key[0]))
                for key, held in sorted(extents.items())
            }

        return self._retry("measure lag", measure)

    def extents(self) -> dict[Partition, range]:
        """The offsets that each partition holds. Under read_committed, they end at the oldest open transaction."""
        return self._retry("list offsets", lambda: self._ask(self._extents))

    def offsets_at(self, seconds: float) -> dict[Partition, int]:
        """Each partition's first offset at that time since the epoch or later, or else its end."""

        def ask(admin: KafkaAdminClient) -> dict[Partition, int]:
            ends = {TopicPartition(*key): held.stop for key, held in self._extents(admin).items()}
            found = admin.list_partition_offsets(
                dict.fromkeys(ends, OffsetTimestamp(round(seconds * 1000))), self._isolation
            )
            return {
                (key.topic, key.partition): found[key].offset if found[key].offset >= 0 else end
                for key, end in ends.items()
            }

        return self._retry("list offsets", lambda: self._ask(ask))

    def first_values(self, most: int, most_bytes: int) -> list[bytes]:
        """Up to about that many of the oldest messages, shared among the partitions, without tombstones."""

        def read() -> list[bytes]:
            extents = {TopicPartition(*key): held for key, held in self._ask(self._extents).items() if held}
            shares = {key: held[: max(most // len(extents), 1)] for key, held in extents.items()}
            until = (time.monotonic() + self._deadline) / 2
            return self._consumer.run(lambda consumer: values_in(consumer, shares, most_bytes, until), self._deadline)

        return self._retry("read messages", read)

    def topic_ids(self) -> dict[str, str]:
        """Each topic's id, which changes if it is deleted and created again. Brokers before Kafka 2.8 give none."""
        partitions = self._retry("list topics", lambda: self._ask(self._partitions))
        return {topic: topic_id for (topic, _), topic_id in partitions.items() if topic_id}

    def mirror(self, group: str, offsets: Offsets) -> None:
        """Commits to a group that has no members, for the partitions that still exist."""

        def commit(admin: KafkaAdminClient) -> None:
            existing = {key: OffsetAndMetadata(offsets[key]) for key in self._partitions(admin) if key in offsets}
            for (topic, number), outcome in admin.alter_group_offsets(group, existing).items():
                if issubclass(outcome, _GROUP_IN_USE):
                    raise BrokerRefused(
                        f"Offsets cannot be mirrored to the group {group!r}, because consumers are using it. "
                        "Set source.group to a name that nothing else uses."
                    )
                if outcome is not errors.NoError:
                    raise outcome(f"{topic}-{number}")

        self._retry(f"mirror offsets to the group {group!r}", lambda: self._ask(commit))

    def _retry(self, purpose: str, attempt: Callable[[], T]) -> T:
        failure = f"Could not {purpose} at {','.join(self._subscription.bootstrap_servers)}"
        if self._subscription.obstacle:
            raise BrokerRefused(f"{failure}: {self._subscription.obstacle}")
        self._deadline = time.monotonic() + self._timeout
        pause = 0.05
        while True:
            try:
                return attempt()
            except (errors.KafkaError, OSError) as error:
                if _is_final(error):
                    raise BrokerRefused(f"{failure}: {error}. Check source.security, and the user's rights.") from None
                if time.monotonic() + 2 * pause >= self._deadline:
                    raise BrokerUnreachable(
                        f"{failure} within {self._timeout:g} s: {error}. Check that the brokers are up, "
                        "and that source.bootstrap_servers and source.security fit their listener."
                    ) from None
            time.sleep(pause)
            pause = min(pause * 2, 0.5)

    def _ask(self, question: Callable[[KafkaAdminClient], T]) -> T:
        return self._admin.run(question, self._deadline)

    def _scan(self, backlogs: dict[TopicPartition, Backlog]) -> None:
        """Gives up after half of the time left, as when tiered storage is slow."""

        def read(consumer: KafkaConsumer) -> bool:
            return scan(consumer, backlogs, until=(time.monotonic() + self._deadline) / 2)

        if not self._scanned <= backlogs.keys():
            self._consumer.close()  # it would ask after a deleted topic ten times a second, for ever
        self._scanned = set(backlogs)
        if any(backlog.undecided for backlog in backlogs.values()) and not self._consumer.run(read, self._deadline):
            self._consumer.close()  # it may be stuck on a connection

    def _partitions(self, admin: KafkaAdminClient) -> dict[TopicPartition, str | None]:
        """The subscribed partitions that exist, each with its topic's id."""
        names, includes = self._subscription.named_topics, self._subscription.includes
        found: dict[TopicPartition, str | None] = {}
        for topic in admin.describe_topics(names):
            name, code = topic["name"], topic["error_code"]
            if topic["is_internal"] or code == errors.UnknownTopicOrPartitionError.errno:
                continue
            if code and (names or includes(name, 0)):
                raise errors.for_code(code)(name)
            keys = (TopicPartition(name, partition["partition_index"]) for partition in topic["partitions"])
            found |= {key: topic.get("topic_id") for key in keys if includes(*key)}
        return found

    def _extents(self, admin: KafkaAdminClient) -> dict[Partition, range]:
        keys = self._partitions(admin)
        starts = admin.list_partition_offsets(dict.fromkeys(keys, OffsetSpec.EARLIEST), self._isolation)
        ends = admin.list_partition_offsets(dict.fromkeys(keys, OffsetSpec.LATEST), self._isolation)
        return {(key.topic, key.partition): range(starts[key].offset, ends[key].offset) for key in keys}


def _is_final(error: Exception) -> bool:
    if isinstance(error, errors.BrokerResponseError):
        return not error.retriable and not isinstance(error, _TRANSIENT)
    return isinstance(error.__context__, ssl.SSLCertVerificationError)


def _retention(admin: KafkaAdminClient, topics: Iterable[str]) -> dict[str, float]:
    """Seconds, for the topics that delete by age and whose configuration this user may see."""
    resources = [ConfigResource("topic", topic, ["retention.ms", "cleanup.policy"]) for topic in topics]
    seconds = {}
    for topic, entries in admin.describe_configs(resources, config_filter="all").get("topic", {}).items():
        config = {name: entry["value"] for name, entry in entries.items()}
        milliseconds = int(config.get("retention.ms") or -1)
        if milliseconds >= 0 and "delete" in (config.get("cleanup.policy") or ""):
            seconds[topic] = milliseconds / 1000
    return seconds


def _lag(backlog: Backlog, headroom_records: int, retention: float | None) -> PartitionLag:
    oldest, headroom = backlog.oldest_timestamp, retention
    if backlog.records and retention is not None:
        headroom = None if oldest is None else max(oldest + retention - time.time(), 0.0)
    return PartitionLag(backlog.records, oldest, headroom_records, headroom)
