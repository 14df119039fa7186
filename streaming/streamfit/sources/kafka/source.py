"""Kafka topics as a source."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from streamfit.config.sources import KafkaSource
from streamfit.ingest.kafka import MESSAGE_COLUMNS
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import Position
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.decoding import Decoding
from streamfit.sources.kafka.batch import MessageBatch
from streamfit.sources.kafka.lag import TopicLagProbe
from streamfit.sources.kafka.ledger import SparkOffsets, TopicLedger, mark_of, offsets_in
from streamfit.sources.replayable import ReplayableSource
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit_connectors.kafka.errors import KafkaSetupError
from streamfit_connectors.kafka.offsets import Offsets, Partition
from streamfit_connectors.kafka.reading import EARLIEST, read_ranges, read_stream
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.spark.logs import DamagedLog, QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_SCHEMA_ID_HEADER = "__value_schema_id"
_SAMPLE_PARTITIONS = 8
_SAMPLE_RECORDS = 1000


@contextmanager
def _usable_settings() -> Iterator[None]:
    """Secrets are read again for each query and each replay, and their files may have gone since the start."""
    try:
        yield
    except KafkaSetupError as error:
        raise ConfigError(str(error)) from None


class TopicSource(ReplayableSource):
    """Each query has a new checkpoint, and starts at the offsets where the range log ends."""

    def __init__(
        self,
        spark: SparkSession,
        decoding: Decoding,
        store: Store,
        generation: int,
        trigger: float | None,
        settings: KafkaSource,
    ) -> None:
        super().__init__(spark, decoding, store, generation, trigger)
        self._settings = settings
        self._has_schema_ids = bool(settings.schema_registry and settings.format == "avro")
        self._first: Offsets | None = None
        self._planned: Offsets = {}
        self._frames: dict[int | None, DataFrame] = {}
        """Spark's own frames for the newest ranges, which spare their first attempt a new connection."""
        with _usable_settings():
            self._ledger = TopicLedger(Subscription.of(settings), self)
        self._schema = self._stream(None).schema
        self.name = self._ledger.source
        self.lag_probe = TopicLagProbe(self._ledger, settings.group)

    def first_offsets(self) -> Offsets | None:
        return self._first

    def planned_offsets(self, head: Position) -> Offsets:
        return self._planned

    def validate(self, head: Manifest) -> None:
        super().validate(head)
        self._note_planned(self.ranges.peek(head.position.next_batch))
        self._ledger.validate(head.position, self._settings.starting)

    def require_labels(self, labels: Sequence[str], head: Manifest) -> None:
        if self._settings.starting == "earliest":  # or else the sample is not of what will be trained
            super().require_labels(labels, head)

    def sample(self, head: Manifest) -> Batch | None:
        filled = ((key, extent[:_SAMPLE_RECORDS]) for key, extent in sorted(self._ledger.extents().items()) if extent)
        if not (ranges := dict(islice(filled, _SAMPLE_PARTITIONS))):
            return None
        start, end = ({key: getattr(each, side) for key, each in ranges.items()} for side in ("start", "stop"))
        return MessageBatch(Position(start=mark_of(start), end=mark_of(end)), self._decoding, head, self._read(ranges))

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        ranges = self.ranges.open(token, head.position, self.name, head.position.next_batch)
        self._note_planned(ranges)
        self._first = offsets_in(ranges[0].start) if ranges else None
        return self._backlog(head, ranges)

    def plan(self, position: Position, head: Manifest) -> Batch:
        located = self._ledger.locate(position, head.position)
        frame = self._frames.pop(position.batch, None) or self._read(located.readable)
        return located.attach_to(MessageBatch(located.position, self._decoding, head, frame))

    def stop(self) -> None:
        super().stop()
        self._ledger.close()

    def _open_stream(self) -> tuple[DataFrame, QueryLog]:
        present = self._ledger.require_topics()
        for name in self._root.names("spark"):
            self._root.delete(f"spark/{name}")
        log = QueryLog(self._root, f"spark/{self._last.generation}-{uuid.uuid4().hex[:8]}")
        reached = offsets_in(self._last.end)
        return self._stream({key: reached.get(key, EARLIEST) for key in present} if self._last.end else None), log

    def _discover(self, log: QueryLog, number: int, frame: DataFrame) -> None:
        end = SparkOffsets(log).end_of(number)
        if self._last.end and end == offsets_in(self._last.end):
            return
        if not self._last.end:
            if (first := SparkOffsets(log).first_offsets()) is None:
                raise DamagedLog(f"{log.uri} does not say where the stream begins.")
            self._first = first
        start = self._last.end or mark_of(self._first or {})
        position = self._next_range(start=mark_of(offsets_in(start)), end=mark_of(end, self._ledger.topic_ids(end)))
        self._frames[position.batch] = frame
        self._planned = {**self._planned, **end}
        self._submit_range(position)

    def _note_planned(self, ranges: Sequence[Position]) -> None:
        self._planned = {key: offset for each in ranges for key, offset in offsets_in(each.end).items()}

    @_usable_settings()
    def _stream(self, starting: Offsets | None) -> DataFrame:
        return self._wanted_columns(read_stream(self._spark, self._settings, self._has_schema_ids, starting))

    @_usable_settings()
    def _read(self, ranges: Mapping[Partition, range]) -> DataFrame:
        if not ranges:
            return self._spark.createDataFrame([], self._schema)
        return self._wanted_columns(read_ranges(self._spark, self._settings, self._has_schema_ids, ranges))

    def _wanted_columns(self, messages: DataFrame) -> DataFrame:
        """A schema's id in a header goes before the value, where the decoders expect it."""
        value = "value"
        if self._has_schema_ids:
            ids = f"filter(headers, header -> header.key = '{_SCHEMA_ID_HEADER}')"
            value = f"concat(coalesce(try_element_at({ids}, -1).value, X''), value) as value"
        further = [name for name in MESSAGE_COLUMNS if self._settings.transform and name != "topic"]
        return messages.selectExpr("topic", "`partition`", "`offset`", value, *(f"`{name}`" for name in further))
