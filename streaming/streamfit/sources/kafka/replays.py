"""Holds logged ranges against what the brokers still have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from streamfit.config.sources import KafkaSource
from streamfit.protocol.ranges import Position
from streamfit.sources.kafka.ledger import broker_errors, offsets_in, usable_settings
from streamfit_connectors.kafka.broker import Broker
from streamfit_connectors.kafka.offsets import Partition
from streamfit_connectors.kafka.subscription import Subscription


def gone_offsets(settings: KafkaSource, ranges: Sequence[Position]) -> Iterator[str]:
    """Describes, for each partition, the offsets of these ranges that can no longer be read."""
    with usable_settings(), broker_errors(), Broker(Subscription.of(settings)) as broker:
        extents, topic_ids = broker.extents(), broker.topic_ids()
    gone: dict[Partition, list[range]] = {}
    for position in ranges:
        starts = offsets_in(position.start)
        for key, end in offsets_in(position.end).items():
            is_same_topic = position.end["topic_ids"].get(key[0], topic_ids.get(key[0])) == topic_ids.get(key[0])
            held = extents[key] if key in extents and is_same_topic else range(end, end)
            start = starts.get(key, 0)
            gaps = [range(start, min(held.start, end)), range(max(held.stop, start), end)]
            gone.setdefault(key, []).extend(filter(None, gaps))
    for (topic, number), gaps in sorted(gone.items()):
        if gaps:
            span = f"{gaps[0][0]} to {gaps[-1][-1]}"
            yield f"{sum(map(len, gaps)):,} offsets of topic {topic}, partition {number} ({span})"
