"""Picks the feed for what was attached."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.config.sources import DirectorySource, KafkaSource, Source
from streamfit.protocol.errors import ConfigError
from streamfit.sources.contract import Feed
from streamfit.sources.dataframe import read_own_frame
from streamfit.sources.decoding import Decoding
from streamfit.sources.dstream import DStreamFeed, forward, text_file_context
from streamfit.sources.files.directory import open_directory, read_drops
from streamfit.sources.query import StructuredFeed, log_folder
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.records.formats import make_format
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MANAGER_KEY = "spark.sql.streaming.checkpointFileManagerClass"
_MANAGERS = [
    f"org.apache.spark.sql.execution.streaming.{package}FileSystemBasedCheckpointFileManager"
    for package in ("", "checkpointing.")  # it moved in Spark 4.1
]


@dataclass(frozen=True)
class Attachment:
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


def choose_feed(spark: SparkSession, attached: Attachment, root: Folder, generation: int) -> Feed:
    stream, source, decoding = attached.stream, attached.source, attached.decoding
    log = QueryLog(root, log_folder(generation))
    described = source if isinstance(source, DirectorySource | KafkaSource) else None
    if getattr(stream, "isStreaming", None) is True:
        if source.transform:
            raise ConfigError("Apply `transform` to the DataFrame yourself, before attaching it.")
        reading = read_own_frame(stream, described, log, attached.deterministic)
    elif stream is not None or (described and described.kind == "dstream"):
        return _dstream_feed(spark, attached, decoding, root, generation)
    elif isinstance(source, KafkaSource):
        from streamfit.sources.kafka.topics import read_topics

        reading = read_topics(_with_quick_logs(spark, root), source, decoding, log)
    elif isinstance(source, DirectorySource):
        reading = read_drops(
            _with_quick_logs(spark, root), source, open_directory(spark, source.path, root), decoding, log
        )
    else:
        raise ConfigError("attach needs a stream, or a `source` with a path or with Kafka's servers.")
    return StructuredFeed(reading, root, log, source.trigger, attached.until_idle)


def _with_quick_logs(spark: SparkSession, root: Folder) -> SparkSession:
    """On a local disk, Spark's usual way to write a log starts several processes for each entry.

    The other one also checks the name and then renames, so it is as atomic there. The user's session is left as it is.
    """
    if root.local_path("") is None or spark.conf.get(_MANAGER_KEY, None):
        return spark
    session = type(spark)(spark.sparkContext, spark._jsparkSession.cloneSession())
    loader = spark._jsparkSession.sharedState().jarClassLoader()
    for name in (name for name in _MANAGERS if loader.getResource(f"{name.replace('.', '/')}.class")):
        session.conf.set(_MANAGER_KEY, name)
    return session


def _dstream_feed(spark: SparkSession, attached: Attachment, decoding: Decoding, root: Folder, generation: int) -> Feed:
    stream, source = attached.stream, attached.source
    folder = open_directory(spark, source.path, root) if isinstance(source, DirectorySource) else None
    if stream is None:
        assert folder is not None
        warnings.filterwarnings("ignore", "DStream is deprecated", FutureWarning)
        checkpoint = f"{root.uri}/spark/dstream-{generation}"
        connect: Any = partial(text_file_context, spark, folder, source.trigger, checkpoint, root.uri)
    elif hasattr(stream, "foreachRDD"):

        def connect() -> Any:
            forward(stream, root.uri)
            return stream.context()

    else:
        batch = " Use spark.readStream rather than spark.read." if hasattr(stream, "isStreaming") else ""
        raise ConfigError(f"attach takes a streaming DataFrame or a DStream, not this {type(stream).__name__}.{batch}")
    return DStreamFeed(spark, root.uri, connect, decoding, folder, stream is None, attached.until_idle)
