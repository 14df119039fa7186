"""Holds the model's Kafka offsets against the brokers: lag, deleted records and topics that were made anew."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from streamfit.ingest.kafka import place_of
from streamfit.ingest.routing import Key, SplitReport
from streamfit.observability.lag import Lag
from streamfit.protocol.errors import ConfigError, InputError, SourceError
from streamfit.protocol.splits import Span
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.kafka.broker import Broker, PartitionLag
from streamfit_connectors.kafka.errors import BrokerError, BrokerRefused
from streamfit_connectors.kafka.offsets import Offsets, Partition, format_offsets, parse_offsets
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.spark.logs import QueryLog

log = logging.getLogger("streamfit")
_SKIP = 'on_data_loss = "skip" (failOnDataLoss=false on your own DataFrame) goes on, and counts them.'
_REMEMBERED_TOPICS = 100


def offsets_in(mark: Any, key: str = "offsets") -> dict[Partition, int]:
    """Reads a position's start or end, which is {"offsets": as Spark writes them, "topic_ids": by name}.

    An end may also have "latest", where the partitions with a backlog then ended, and "gone", the ids of topics that
    the stream has stopped reading.
    """
    return parse_offsets(json.dumps(mark.get(key, {}))) if mark else {}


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
        self._backlogs: dict[Partition, int] = {}
        """How far the gauge has seen each partition's records reach. A deleted topic can no longer be asked."""
        self._counted: tuple[int, list[Partition]] = (-1, [])
        """The last batch that was located, and the deleted partitions that it accounts for."""
        self._oldest: dict[Partition, int] = {}
        """Each partition's first offset when that batch was located."""
        self.source = f"Kafka topics {subscription.pattern or ', '.join(subscription.named_topics or ())}"

    def gauge(self) -> TopicLagProbe | None:
        if self._subscription.obstacle:
            log.warning("Lag cannot be measured: %s", self._subscription.obstacle)
            return None
        return TopicLagProbe(self._subscription, self._query, self._group, self._backlogs)

    def check_start(self, head: Manifest, starting: Any = "earliest") -> None:
        if self._subscription.obstacle:
            return
        with _broker(self._subscription) as broker:
            extents = broker.extents()
            _recreated(head, broker.topic_ids(), self._subscription)
        if absent := _absent_topics(self._subscription, extents):
            raise ConfigError(f"The brokers have no topic {absent}. Create it, or correct `topics`.")
        _require_backlogs(self._subscription, self._query, head, {}, extents)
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
        mark, lost = _mark(end, {}), 0
        if not self._subscription.obstacle:
            with _broker(self._subscription) as broker:
                read = {topic for topic, _ in end}
                topic_ids = {topic: id_ for topic, id_ in broker.topic_ids().items() if topic in read}
                extents = broker.extents()
            known = self._known_ends(position.batch, head)
            for topic in _recreated(head, topic_ids, self._subscription):
                passed = sum(min(start[key], end.get(key, 0)) for key in start if key[0] == topic)
                log.warning("Topic %s was created again. Spark skips its first %d offsets.", topic, passed)
                lost += passed
            self._require_no_truncation(start, end)
            gone = [key for key in start | known if key not in end and (key in start or key not in extents)]
            deleted = {key: range(start.get(key, 0), known.get(key, 0)) for key in gone}
            for key, offset in end.items():
                oldest = extents[key].start if key in extents else offset
                deleted[key] = range(
                    start.get(key, 0), min(oldest, offset) if self._subscription.skips_lost else oldest
                )
            lost += count_lost(self._subscription, deleted)
            self._counted = (position.batch, gone)
            self._oldest = {key: extents[key].start if key in extents else offset for key, offset in end.items()}
            ends = {key: extents[key].stop if key in extents else known.get(key, 0) for key in end}
            latest = {key: offset for key, offset in ends.items() if offset > end[key]}
            extras = {"latest": json.loads(format_offsets(latest)), "gone": self._gone_ids(head, topic_ids, gone)}
            mark = _mark(end, topic_ids) | {key: value for key, value in extras.items() if value}
        return position.model_copy(update={"start": _mark(start, {}), "end": mark}), lost

    def count_lost_since(self, position: Position, seals: Mapping[Key, SplitReport]) -> int:
        """Counts the batch's offsets that Kafka deleted after it was located and before they were read."""
        subscription, start = self._subscription, offsets_in(position.start)
        if subscription.obstacle or not (subscription.skips_lost or subscription.pattern):  # Spark would have failed
            return 0
        spans: dict[object, list[Span]] = {}
        for key, seal in seals.items():
            spans.setdefault(key[0], []).extend(seal.spans)
        unread = [
            (key, gap)
            for key, end in offsets_in(position.end).items()
            for gap in _gaps(max(start.get(key, 0), self._oldest.get(key, 0)), end, spans.get(place_of(*key), []))
        ]
        if not unread:
            return 0
        # A gap that still lies in the log is a transaction's marker, an aborted record or a compacted one.
        with _broker(subscription) as broker:
            extents = broker.extents()
        deleted = (
            {key: range(gap.start, min(gap.stop, extents[key].start)) if key in extents else gap} for key, gap in unread
        )
        return sum(count_lost(subscription, each) for each in deleted)

    def _known_ends(self, batch: int, head: Manifest) -> dict[Partition, int]:
        if batch > self._counted[0]:
            for key in self._counted[1]:
                self._backlogs.pop(key, None)
        return _furthest(offsets_in(head.position.end, "latest"), self._backlogs.copy())

    def _require_no_truncation(self, start: Offsets, end: Offsets) -> None:
        for (topic, number), offset in end.items():
            if offset < start.get((topic, number), 0) and not self._subscription.skips_lost:
                raise InputError(
                    f"Topic {topic}, partition {number} ends at offset {offset}, and the job is at "
                    f"{start[topic, number]}. Either Kafka has lost records, or `starting` lies beyond its end. "
                    'on_data_loss = "skip" goes on from there.'
                )

    def _gone_ids(self, head: Manifest, topic_ids: dict[str, str], gone: list[Partition]) -> list[str]:
        """A topic that was only hidden, as by an ACL, comes back with its id, and Spark would read it all again."""
        before = head.position.end or {}
        ids = list(before.get("gone", ()))
        if (back := [topic for topic, id_ in topic_ids.items() if id_ in ids]) and not self._subscription.skips_lost:
            raise InputError(
                f"Topic {', '.join(back)} had vanished and is back, so its records would be trained again. "
                'on_data_loss = "skip" accepts that.'
            )
        for topic in sorted({topic for topic, _ in gone}):
            log.warning("Topic %s was deleted. Records that came after streamfit last saw it cannot be counted.", topic)
            ids += filter(None, [before.get("topic_ids", {}).get(topic)])
        return [id_ for id_ in ids if id_ not in topic_ids.values()][-_REMEMBERED_TOPICS:]


def count_lost(subscription: Subscription, deleted: Mapping[Partition, range]) -> int:
    """Counts untrained offsets that Kafka has deleted. Raises InputError if there are any, unless they are skipped."""
    named = "; ".join(
        f"{len(gap)} offsets of topic {topic}, partition {number} ({gap[0]} to {gap[-1]})"
        for (topic, number), gap in sorted(deleted.items())
        if gap
    )
    if named and not subscription.skips_lost:
        raise InputError(f"Kafka deleted records before they were trained: {named}. {_SKIP}")
    if named:
        log.warning("Skipping records that Kafka deleted before they were trained: %s.", named)
    return sum(map(len, deleted.values()))


def _gaps(start: int, end: int, spans: Iterable[Sequence[int]]) -> Iterator[range]:
    """The offsets from `start` to `end` that no span covers."""
    for first, past in (*sorted(map(tuple, spans)), (end, end)):
        if start < min(first, end):
            yield range(start, min(first, end))
        start = max(start, past)


def _require_backlogs(
    subscription: Subscription, query: QueryLog, head: Manifest, seen: Offsets, present: Container[Partition]
) -> None:
    """Raises if a topic was deleted with records that no batch has planned. No batch may come to notice it."""
    known = _furthest(offsets_in(head.position.end, "latest"), seen)
    if subscription.skips_lost or all(key in present for key in known):
        return
    reached = _committed(head, query) or {}
    # A batch in hand may have read its share already, and another may have followed since `head` was read.
    for batch in range(0 if head.position.batch is None else head.position.batch + 1, _batches_planned(query)):
        reached = _furthest(reached, parse_offsets(query.end_offsets(batch)[0]))
    count_lost(subscription, {key: range(reached.get(key, 0), known[key]) for key in known if key not in present})


def _batches_planned(query: QueryLog) -> int:
    return 0 if (last := query.last_planned()) is None else last + 1


def _furthest(first: Offsets, second: Offsets) -> dict[Partition, int]:
    return {key: max(first.get(key, 0), second.get(key, 0)) for key in {*first, *second}}


def _absent_topics(subscription: Subscription, partitions: Iterable[Partition]) -> str:
    return ", ".join(sorted(set(subscription.named_topics or ()) - {topic for topic, _ in partitions}))


@contextmanager
def _broker(subscription: Subscription) -> Iterator[Broker]:
    try:
        with Broker(subscription) as broker:
            yield broker
    except BrokerError as error:
        raise (ConfigError if isinstance(error, BrokerRefused) else SourceError)(str(error)) from None


class TopicLagProbe:
    interval = 1.0

    def __init__(
        self, subscription: Subscription, query: QueryLog, group: str | None, backlogs: dict[Partition, int]
    ) -> None:
        """It keeps `backlogs` up to date with how far each partition's untrained records reach."""
        self._subscription = subscription
        self._query = query
        self._group = group
        self._backlogs = backlogs
        self._arrivals: dict[Partition, tuple[int, float]] = {}
        """An offset of each partition, and a time by which the records before it had arrived."""
        self._broker = Broker(subscription, timeout=5)
        self._mirrored: Any = None

    def measure(self, head: Manifest) -> Lag | None:
        try:
            _recreated(head, self._broker.topic_ids(), self._subscription)
            if (committed := _committed(head, self._query)) is None:
                return None
            partitions = self._broker.measure(committed)
            self._mirror(head, committed)
        except BrokerError as error:
            raise OSError(str(error)) from None
        if not partitions and not self._subscription.pattern:
            raise OSError("The brokers no longer have the topics.")
        if self._subscription.pattern:
            self._note_backlogs(committed, partitions)
            _require_backlogs(self._subscription, self._query, head, self._backlogs.copy(), partitions)
        self._arrivals = {
            key: self._arrival(key, committed.get(key, 0), lag) for key, lag in partitions.items() if lag.records
        }
        return Lag(min((when for _, when in self._arrivals.values()), default=None), partitions=partitions)

    def require_source(self) -> None:
        with _broker(self._subscription) as broker:
            if absent := _absent_topics(self._subscription, broker.extents()):
                raise InputError(
                    f"Topic {absent} was deleted. The model is kept: once the topic is created again or `topics` is "
                    "corrected, `streamfit adopt` lets it read from the start."
                )

    def ignored_files(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._broker.close()

    def _note_backlogs(self, committed: Offsets, partitions: Mapping[Partition, PartitionLag]) -> None:
        for key, offset in self._backlogs.copy().items():
            if offset <= committed.get(key, 0) or (key in partitions and not partitions[key].records):
                self._backlogs.pop(key, None)
        self._backlogs |= {key: committed.get(key, 0) + lag.records for key, lag in partitions.items() if lag.records}

    def _arrival(self, key: Partition, position: int, lag: PartitionLag) -> tuple[int, float]:
        """A record whose timestamp cannot be read is at least as old as the first sight of its offset."""
        if lag.oldest_timestamp is not None:
            return position + 1, lag.oldest_timestamp
        known = self._arrivals.get(key)
        return known if known and position < known[0] else (position + lag.records, time.time())

    def _mirror(self, head: Manifest, committed: Offsets) -> None:
        if self._group and head.position.end and committed != self._mirrored:
            try:
                self._broker.mirror(self._group, committed)
            except BrokerRefused as error:  # it is only for display, so training goes on
                log.warning("%s", error)
            self._mirrored = committed
