"""Kafka positions as Spark writes them."""

import json
from collections.abc import Mapping

Partition = tuple[str, int]
"""A topic's name and a partition's number."""

Offsets = Mapping[Partition, int]
"""The next offset to read in each partition."""


def parse_offsets(text: str) -> dict[Partition, int]:
    """Reads `{"topic": {"0": 12}}`, and raises ValueError for anything else."""
    try:
        offsets = {
            (topic, int(number)): offset
            for topic, partitions in json.loads(text).items()
            for number, offset in partitions.items()
        }
        if all(type(offset) is int and offset >= 0 for offset in offsets.values()):
            return offsets
    except (ValueError, AttributeError):
        pass
    raise ValueError(f"These are not Kafka offsets: {text[:200]!r}")


def format_offsets(offsets: Offsets) -> str:
    """The JSON that Spark's `startingOffsets` takes, and that `parse_offsets` reads."""
    nested: dict[str, dict[str, int]] = {}
    for (topic, number), offset in sorted(offsets.items()):
        nested.setdefault(topic, {})[str(number)] = offset
    return json.dumps(nested, separators=(",", ":"))
