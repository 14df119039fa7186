"""A batch of Kafka messages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.ingest import kafka as messages
from streamfit.ingest.decoding import DecodeRequest
from streamfit.ingest.routing import BatchRouting, Key
from streamfit.protocol.ranges import Position
from streamfit.sources.decoding import DecodedBatch, Decoding
from streamfit.sources.frames import for_each_partition, sample_fields
from streamfit.sources.kafka.ledger import offsets_in
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def name_message(place: str, offset: int | None) -> str:
    topic, partition = place.split()
    return f"topic {topic}, partition {int(partition)}" + ("" if offset is None else f", offset {offset}")


class MessageBatch(DecodedBatch):
    """A range of offsets in each partition, as rows of a DataFrame."""

    def __init__(self, position: Position, decoding: Decoding, head: Manifest, frame: DataFrame) -> None:
        super().__init__(position, decoding, head, frame.sparkSession)
        self._frame = frame

    def _infer(self, labels: Sequence[str]) -> list[Column]:
        return sample_fields(self._frame, partial(messages.infer, self._decoding.decoder))

    def _send_decoded(self, routing: BatchRouting) -> None:
        for_each_partition(self._frame, partial(messages.send_messages, self._decoding.decoder, routing))

    def frames(self, request: DecodeRequest) -> list[DataFrame]:
        schema = request.schema("string", *(f"`{name}` {kind}" for name, kind in messages.MESSAGE_COLUMNS.items()))
        return [self._frame.mapInArrow(partial(messages.for_transform, self._decoding.decoder, request), schema)]

    def _planned_keys(self) -> list[Key]:
        start, end = offsets_in(self.position.start), offsets_in(self.position.end)
        return sorted((messages.place_of(*key),) for key, offset in end.items() if offset != start.get(key))

    def origin(self, place: Any, position: int | None, splits: Any) -> str:
        return name_message(place, position) if isinstance(place, str) else super().origin(place, position, splits)
