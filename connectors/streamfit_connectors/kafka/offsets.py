"""Kafka positions as Spark writes them."""

import json
from collections.abc import Mapping

Partition = tuple[str, int]
"""A topic's name and a partition's number."""

Offsets = Mapping[Partition, int]
"""The next offset to read in each partition."""


def parse_offsets(data: str | bytes) -> dict[Partition, int]:
    """Reads `{"topic": {"0": 12}}`, alone or as the whole of `sources/0/0` or of a one-source `offsets/N`.

    Raises ValueError for anything else.
    """
    text = data.decode() if isinstance(data, bytes) else data
    text = text.removeprefix("\0").strip()  # sources/0/0 opens with a zero byte
    if text.startswith("v"):
        text = _source_line(text.splitlines())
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


def _source_line(lines: list[str]) -> str:
    version, *rest = lines
    if version not in ("v1", "v2"):
        raise ValueError(f"Spark's offset log has version {version[:20]!r}; only v1 and v2 are known.")
    # The offset log has a line of metadata before its sources; the source's own log has none.
    sources = rest[1:] or rest
    if len(sources) != 1:
        raise ValueError(f"Spark's offset log has {len(sources)} sources, not one.")
    return sources[0].partition(":")[2] if version == "v2" else sources[0]
