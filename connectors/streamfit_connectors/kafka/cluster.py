"""One attempt's view of the cluster: its partitions, their leaders, and the requests that go to them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from kafka import errors
from kafka.protocol.admin import DescribeConfigsRequest
from kafka.protocol.consumer import FetchRequest, ListOffsetsRequest, OffsetCommitRequest
from kafka.protocol.metadata import FindCoordinatorRequest, MetadataRequest

from streamfit_connectors.kafka.offsets import Offsets, Partition
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.kafka.wire import Address, Wire

_EARLIEST, _LATEST = -2, -1
_TOPIC_RESOURCE = 2
_MAX_RESPONSE_BYTES = 32 << 20


class Cluster:
    """Raises kafka-python's errors, and never retries. Topics that do not exist are left out."""

    def __init__(self, wire: Wire, seed: Address, subscription: Subscription, deadline: float) -> None:
        self._wire, self._seed, self._deadline = wire, seed, deadline
        self._isolation = int(subscription.read_committed)
        names = subscription.named_topics
        request = MetadataRequest(
            topics=names and [MetadataRequest.MetadataRequestTopic(name=name) for name in names],
            allow_auto_topic_creation=False,
            min_version=4,
        )
        # Half the time, so that one silent bootstrap server leaves some for the next.
        metadata = wire.send(seed, request, (time.monotonic() + deadline) / 2)
        brokers = {broker.node_id: (broker.host, broker.port) for broker in metadata.brokers}
        self.topic_ids: dict[str, str] = {}
        self.leaders: dict[Partition, Address | None] = {}
        for topic in metadata.topics:
            if topic.is_internal or topic.error_code == errors.UnknownTopicOrPartitionError.errno:
                continue
            if names or subscription.includes(topic.name, 0):
                _check(topic.error_code, topic.name)
            for partition in topic.partitions:
                if subscription.includes(topic.name, partition.partition_index):
                    self.leaders[topic.name, partition.partition_index] = brokers.get(partition.leader_id)
                    if topic.topic_id and topic.topic_id.int:
                        self.topic_ids[topic.name] = str(topic.topic_id)

    def starts(self) -> dict[Partition, int]:
        return self._list_offsets(_EARLIEST)

    def ends(self) -> dict[Partition, int]:
        """Under read_committed, a partition ends where its oldest open transaction begins."""
        return self._list_offsets(_LATEST)

    def fetch(self, positions: Offsets, max_bytes: int) -> dict[Partition, Any]:
        """What a consumer would get, for up to `max_bytes` a partition, without waiting for more."""
        Topic = FetchRequest.FetchTopic

        def request(topics: dict[str, list[int]]) -> Any:
            def wanted(name: str, n: int) -> Any:
                return Topic.FetchPartition(partition=n, fetch_offset=positions[name, n], partition_max_bytes=max_bytes)

            return FetchRequest(
                max_wait_ms=0,
                min_bytes=0,
                max_bytes=_MAX_RESPONSE_BYTES,
                isolation_level=self._isolation,
                topics=[Topic(topic=name, partitions=[wanted(name, n) for n in ns]) for name, ns in topics.items()],
                forgotten_topics_data=[],
                min_version=4,
                max_version=12,  # later versions take ids in place of names
            )

        responses = self._ask_leaders(positions, request)
        return _by_partition(positions, ((t.topic, t.partitions) for r in responses for t in r.responses))

    def retention(self) -> dict[str, float]:
        """Seconds, for the topics that delete by age and whose configuration this user may see."""
        topics = sorted({topic for topic, _ in self.leaders})
        if not topics:
            return {}
        resources = [(_TOPIC_RESOURCE, topic, ["retention.ms", "cleanup.policy"]) for topic in topics]
        response = self._wire.send(self._seed, DescribeConfigsRequest(resources=resources), self._deadline)
        seconds = {}
        for result in response.results:
            config = {entry.name: entry.value for entry in result.configs}
            milliseconds = int(config.get("retention.ms") or -1)
            if milliseconds >= 0 and "delete" in (config.get("cleanup.policy") or ""):
                seconds[result.resource_name] = milliseconds / 1000
        return seconds

    def commit(self, group: str, offsets: Offsets) -> None:
        found = self._wire.send(
            self._seed, FindCoordinatorRequest(key=group, key_type=0, max_version=3), self._deadline
        )
        _check(found.error_code, f"group {group}")
        Topic = OffsetCommitRequest.OffsetCommitRequestTopic

        def committed(name: str, n: int) -> Any:
            return Topic.OffsetCommitRequestPartition(partition_index=n, committed_offset=offsets[name, n])

        request = OffsetCommitRequest(
            group_id=group,
            generation_id_or_member_epoch=-1,
            member_id="",
            topics=[
                Topic(name=name, partitions=[committed(name, n) for n in ns]) for name, ns in _by_topic(offsets).items()
            ],
            max_version=8,
        )
        response = self._wire.send((found.host, found.port), request, self._deadline)
        _by_partition(offsets, ((topic.name, topic.partitions) for topic in response.topics))

    def _list_offsets(self, which: int) -> dict[Partition, int]:
        Topic = ListOffsetsRequest.ListOffsetsTopic

        def request(topics: dict[str, list[int]]) -> Any:
            wanted = [
                Topic(
                    name=name,
                    partitions=[Topic.ListOffsetsPartition(partition_index=n, timestamp=which) for n in ns],
                )
                for name, ns in topics.items()
            ]
            return ListOffsetsRequest(replica_id=-1, isolation_level=self._isolation, topics=wanted, min_version=2)

        responses = self._ask_leaders(self.leaders, request)
        results = _by_partition(self.leaders, ((t.name, t.partitions) for r in responses for t in r.topics))
        return {partition: result.offset for partition, result in results.items()}

    def _ask_leaders(
        self, partitions: Iterable[Partition], request: Callable[[dict[str, list[int]]], Any]
    ) -> list[Any]:
        shares = defaultdict(list)
        for topic, number in partitions:
            leader = self.leaders[topic, number]
            if leader is None:
                raise errors.LeaderNotAvailableError(f"{topic}-{number}")
            shares[leader].append((topic, number))
        return [self._wire.send(leader, request(_by_topic(share)), self._deadline) for leader, share in shares.items()]


def _by_topic(partitions: Iterable[Partition]) -> dict[str, list[int]]:
    topics = defaultdict(list)
    for topic, number in partitions:
        topics[topic].append(number)
    return topics


def _by_partition(asked: Iterable[Partition], topics: Iterable[tuple[str, list[Any]]]) -> dict[Partition, Any]:
    """Checks that each partition was answered, and without an error."""
    results = {(name, result.partition_index): result for name, listed in topics for result in listed}
    for topic, number in asked:
        if (topic, number) not in results:  # as when the broker throttles a fetch
            raise errors.RequestTimedOutError(f"{topic}-{number} was not answered")
        _check(results[topic, number].error_code, f"{topic}-{number}")
    return results


def _check(code: int, subject: str) -> None:
    if code:
        raise errors.for_code(code)(subject)
