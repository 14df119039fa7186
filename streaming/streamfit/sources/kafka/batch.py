"""A batch of Kafka messages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from streamfit.ingest import kafka as messages
from streamfit.ingest.decoding import DecodeRequest, Place
from streamfit.ingest.frames import Cut
from streamfit.ingest.routing import BatchRouting, Key
from streamfit.protocol.ranges import Position
from streamfit.sources.decoding import DecodedBatch, Decoding
from streamfit.sources.frames import for_each_partition, sample_fields
from streamfit.sources.kafka.ledger import offsets_in
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MOST_PLANNED = 10_000  # A new partition's range starts at 0, however much of it has expired.


def name_message(place: str, offset: int | None) -> str:
    topic, partition = place.split()
    return f"topic {topic}, partition {int(partition)}" + ("" if offset is None else f", offset {offset}")


class MessageBatch(DecodedBatch):
    """A range of offsets in each partition, as rows of a DataFrame."""

    def __init__(self, position: Position, decoding: Decoding, head: Manifest, frame: DataFrame) -> None:
        super().__init__(position, decoding, head, frame.sparkSession)
        self._frame = frame

    def message_column(self, name: str) -> str | None:
        if name not in messages.OF_THE_MESSAGE:
            return None
        return name if self.transform else messages.OF_THE_MESSAGE[name]

    def _infer(self, labels: Sequence[str]) -> list[Column]:
        return sample_fields(self._frame, partial(messages.infer, self._decoding.decoder))

    def _send_decoded(self, routing: BatchRouting) -> None:
        send = partial(messages.send_messages, self._decoding.decoder, routing, self._starts())
        for_each_partition(self._frame, send)

    def _cut(self) -> Cut:
        return partial(messages.cut, self._starts())

    def _starts(self) -> dict[Place, int]:
        return {place: offsets.start for place, offsets in self._ranges().items()}

    def frames(self, request: DecodeRequest) -> list[DataFrame]:
        schema = request.schema("string", *(f"`{name}` {kind}" for name, kind in messages.MESSAGE_COLUMNS.items()))
        return [self._frame.mapInArrow(partial(messages.for_transform, self._decoding.decoder, request), schema)]

    def _planned_keys(self) -> list[Key]:
        """A split with no record is never reported, so those after it are trained when Spark's job has ended."""
        counts = {place: max(len(offsets[:: messages.SPLIT_OFFSETS]), 1) for place, offsets in self._ranges().items()}
        keys = ((place, number) for place in sorted(counts) for number in range(counts[place]))
        return list(islice(keys, _MOST_PLANNED))

    def _ranges(self) -> dict[str, range]:
        start, end = offsets_in(self.position.start), offsets_in(self.position.end)
        return {
            messages.place_of(*key): range(start.get(key, 0), end[key]) for key in end if end[key] != start.get(key)
        }

    def origin(self, place: Any, position: int | None, splits: Any) -> str:
        return name_message(place, position) if isinstance(place, str) else super().origin(place, position, splits)
