"""Picks the source for what was attached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamfit.config.sources import DirectorySource, KafkaSource, Source
from streamfit.protocol.errors import ConfigError
from streamfit.sources.contract import StreamSource
from streamfit.sources.dataframe import DataFrameSource
from streamfit.sources.decoding import Decoding
from streamfit.sources.dstream import DStreamSource
from streamfit.sources.files.directory import open_directory
from streamfit.sources.files.source import FileSource
from streamfit.sources.query import query_log
from streamfit.sources.upstream import find_upstream
from streamfit.store.reader import Store
from streamfit_connectors.records.formats import make_format

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Attachment:
    """The arguments of `Trainer.attach`."""

    stream: Any
    """A streaming DataFrame, a DStream, or None to read `source`."""
    source: Source
    until_idle: bool
    deterministic: bool

    @property
    def decoding(self) -> Decoding:
        source = self.source
        assert not isinstance(source.transform, str)
        return Decoding(make_format(source), source.transform, source.typed_columns, self.deterministic)


def choose_source(spark: SparkSession, attached: Attachment, store: Store, generation: int) -> StreamSource:
    stream, source, decoding = attached.stream, attached.source, attached.decoding
    trigger = None if attached.until_idle else source.trigger
    if getattr(stream, "isStreaming", None) is True:
        if source.transform:
            raise ConfigError("Apply `transform` to the DataFrame yourself, before attaching it.")
        described = source if isinstance(source, DirectorySource | KafkaSource) else None
        log = query_log(store.root, generation)
        return DataFrameSource(find_upstream(stream, described, log, attached.deterministic), store, log, trigger)
    if stream is not None and not hasattr(stream, "foreachRDD"):
        batch = " Use spark.readStream rather than spark.read." if hasattr(stream, "isStreaming") else ""
        raise ConfigError(f"attach takes a streaming DataFrame or a DStream, not this {type(stream).__name__}.{batch}")
    folder = open_directory(spark, source.path, store.root) if isinstance(source, DirectorySource) else None
    if stream is None and folder and isinstance(source, DirectorySource) and source.kind == "files":
        return FileSource(spark, decoding, store, generation, trigger, folder, source)
    if stream is not None or folder:
        return DStreamSource(spark, stream, decoding, store.root, folder, source.trigger, attached.until_idle)
    if isinstance(source, KafkaSource):
        from streamfit.sources.kafka.source import TopicSource

        return TopicSource(spark, decoding, store, generation, trigger, source)
    raise ConfigError("attach needs a stream, or a `source` with a path or with Kafka's servers.")
