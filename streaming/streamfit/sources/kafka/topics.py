"""Kafka as a Structured Streaming source."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.config.sources import KafkaSource
from streamfit.ingest import kafka as messages
from streamfit.ingest.decoding import DecodeRequest
from streamfit.ingest.routing import BatchRouting, Key
from streamfit.protocol.errors import ConfigError
from streamfit.sources.batch import Batch
from streamfit.sources.decoding import DecodedBatch, Decoding
from streamfit.sources.frames import for_each_partition, sample_fields
from streamfit.sources.kafka.ledger import TopicLedger, offsets_in
from streamfit.sources.query import StreamSource
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.kafka.errors import KafkaSetupError
from streamfit_connectors.kafka.reading import read_stream
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.records.contract import Column
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_SCHEMA_ID_HEADER = "__value_schema_id"


def read_topics(spark: SparkSession, source: KafkaSource, decoding: Decoding, log: QueryLog) -> StreamSource:
    try:
        ledger = TopicLedger(Subscription.of(source), log, source.group)
        stream = _read_wanted_columns(spark, source)
    except KafkaSetupError as error:
        raise ConfigError(str(error)) from None

    def plan(frame: DataFrame, position: Position, head: Manifest) -> Batch:
        position, lost = ledger.locate(position, head)
        batch = MessageBatch(position, decoding, head, frame)
        batch.lost_offsets, batch.count_lost = lost, partial(ledger.count_lost_since, position)
        return batch

    def check(head: Manifest) -> None:
        ledger.check_start(head, source.starting)

    return StreamSource(stream, plan, ledger.source, ledger.gauge(), check)


def _read_wanted_columns(spark: SparkSession, source: KafkaSource) -> DataFrame:
    """A schema's id in a header goes before the value, where the decoders expect it."""
    value = "value"
    if has_ids := bool(source.schema_registry and source.format == "avro"):
        ids = f"filter(headers, header -> header.key = '{_SCHEMA_ID_HEADER}')"
        value = f"concat(coalesce(try_element_at({ids}, -1).value, X''), value) as value"
    further = [name for name in messages.MESSAGE_COLUMNS if source.transform and name != "topic"]
    stream = read_stream(spark, source, headers=has_ids)
    return stream.selectExpr("topic", "`partition`", "`offset`", value, *(f"`{name}`" for name in further))


def name_message(place: str, offset: int | None) -> str:
    topic, partition = place.split()
    return f"topic {topic}, partition {int(partition)}" + ("" if offset is None else f", offset {offset}")


class MessageBatch(DecodedBatch):
    def __init__(self, position: Position, decoding: Decoding, head: Manifest, frame: DataFrame) -> None:
        super().__init__(position, decoding, head, frame.sparkSession)
        self._frame = frame

    def _infer(self, labels: Sequence[str]) -> list[Column]:
        return sample_fields(self._frame, partial(messages.infer, self._decoding.decoder))

    def _deal(self, table: BatchRouting) -> None:
        for_each_partition(self._frame, partial(messages.send_messages, self._decoding.decoder, table))

    def frames(self, request: DecodeRequest) -> list[DataFrame]:
        schema = request.schema("string", *(f"`{name}` {kind}" for name, kind in messages.MESSAGE_COLUMNS.items()))
        return [self._frame.mapInArrow(partial(messages.for_transform, self._decoding.decoder, request), schema)]

    def _planned_keys(self) -> list[Key]:
        start, end = offsets_in(self.position.start), offsets_in(self.position.end)
        return sorted((messages.place_of(*key),) for key, offset in end.items() if offset != start.get(key))

    def origin(self, place: Any, position: int | None, seals: Any) -> str:
        return name_message(place, position) if isinstance(place, str) else super().origin(place, position, seals)
