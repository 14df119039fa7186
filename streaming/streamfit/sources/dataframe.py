"""A streaming DataFrame that the user built, with as much as can be learned of its source."""

from __future__ import annotations

import fnmatch
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.config.sources import DirectorySource, KafkaSource
from streamfit.ingest.frames import ORIGIN
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.splits import WholeFile
from streamfit.sources.batch import Batch
from streamfit.sources.files.batch import LOST
from streamfit.sources.files.directory import gauge_of, guard_of, logged_files, relative_name
from streamfit.sources.frames import FrameBatch
from streamfit.sources.query import StreamSource
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.filesystems.locations import open_folder
from streamfit_connectors.spark.logs import QueryLog, plain_uri

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_FILE_PLACE = (
    "format_string('%020d %s %020d', unix_millis(_metadata.file_modification_time) + 1000000000000000, "
    "_metadata.file_path, _metadata.file_block_start)"
)
"""Sorts by date, name and block. The constant keeps dates before 1970 in order."""
_KAFKA_PLACE = "format_string('%s %06d', topic, `partition`)"


def read_own_frame(
    stream: DataFrame, source: DirectorySource | KafkaSource | None, log: QueryLog, deterministic: bool
) -> StreamSource:
    leaves: Any = stream._jdf.queryExecution().analyzed().collectLeaves()
    sources = [leaf for leaf in map(leaves.apply, range(leaves.size())) if leaf.isStreaming()]
    kind = sources[0].getClass().getSimpleName() if len(sources) == 1 else None
    if source and kind is None:
        raise ConfigError("`source` describes one source, and this DataFrame reads several.")
    if kind == "StreamingRelation" and (files := re.fullmatch(r"FileSource\[(.*)\]", sources[0].sourceName())):
        path = source.path if isinstance(source, DirectorySource) else files[1]
        if source or not re.search(r"[*?\[{]", path):
            return _from_files(stream, path, sources[0].dataSource().options(), log, deterministic)
    elif kind == "StreamingRelationV2" and (reading := _from_kafka(stream, source, log)):
        return reading
    elif source:
        raise ConfigError(f'This DataFrame does not read from a source of kind "{source.kind}".')
    return StreamSource(stream, lambda frame, position, _: FrameBatch(position, frame), may_hold_state=True)


def _from_files(stream: DataFrame, path: str, options: Any, log: QueryLog, deterministic: bool) -> StreamSource:
    spark = stream.sparkSession
    folder = open_folder(path, spark.sparkContext)
    glob = options.get("pathGlobFilter")
    patterns = _alternatives(glob.get()) if glob.isDefined() else ["*"]
    recursion = options.get("recursiveFileLookup")
    recursive = recursion.isDefined() and recursion.get().lower() == "true"
    guard = guard_of(spark, folder, log)
    if deterministic:
        spark.conf.set("spark.sql.files.minPartitionNum", "1")  # or blocks would follow the core count

    def accepts(name: str) -> bool:
        *folders, base = name.split("/")
        if not recursive and not all("=" in each for each in folders):  # Spark enters only partition folders
            return False
        return not base.endswith("._COPYING_") and any(fnmatch.fnmatchcase(base, each) for each in patterns)

    def plan(frame: DataFrame, position: Position, head: Manifest) -> Batch:
        position, logged = logged_files(log, position, head)
        names = {relative_name(folder, file.uri): file.uri for file in logged}
        guard.await_commits(list(names), head)
        batch = FrameBatch(position, frame, _name_block)
        for name, uri in names.items():
            if folder.info(name) is None:
                batch.own_rejects.reject(LOST, WholeFile(uri))
        return batch

    marked = _with_origin(stream, _FILE_PLACE, "cast(null as long)")
    return StreamSource(marked, plan, folder.uri, gauge_of(spark, folder, log, accepts), may_hold_state=True)


def _from_kafka(stream: DataFrame, source: Any, log: QueryLog) -> StreamSource | None:
    from streamfit.sources.kafka.ledger import TopicLedger
    from streamfit.sources.kafka.topics import name_message
    from streamfit_connectors.kafka.recognition import recognise
    from streamfit_connectors.kafka.subscription import Subscription

    if (subscription := recognise(stream)) is None:
        return None
    given = isinstance(source, KafkaSource)
    if given:
        subscription = replace(
            subscription,
            bootstrap_servers=source.bootstrap_servers,
            credentials=Subscription.of(source).credentials,
            obstacle=None,
        )
    ledger = TopicLedger(subscription, log, source.group if given else None)

    def plan(frame: DataFrame, position: Position, head: Manifest) -> Batch:
        position, lost = ledger.locate(position, head)
        batch = FrameBatch(position, frame, name_message)
        batch.lost_offsets, batch.count_lost = lost, partial(ledger.count_lost_since, position)
        return batch

    kept = {"topic", "partition", "offset"} <= set(stream.columns)
    marked = _with_origin(stream, _KAFKA_PLACE, "`offset`") if kept else stream
    return StreamSource(marked, plan, ledger.source, ledger.gauge(), ledger.check_start, may_hold_state=True)


def _with_origin(stream: DataFrame, place: str, position: str) -> DataFrame:
    """After an aggregation or the like, rows no longer have one, and Spark's partitions give the order."""
    from pyspark.errors import AnalysisException

    with suppress(AnalysisException):
        return stream.selectExpr("*", f"named_struct('place', {place}, 'position', {position}) as {ORIGIN}")
    return stream


def _name_block(place: str, position: int | None) -> str:
    _, path, start = place.split()
    block = f", block at byte {int(start)}" if int(start) else ""
    return plain_uri(path) + block + ("" if position is None else f", row {position + 1}")


def _alternatives(glob: str) -> list[str]:
    """Hadoop's braces, which fnmatch lacks."""
    if not (braces := re.search(r"\{([^{}]*)\}", glob)):
        return [glob.replace("[^", "[!")]
    before, after = glob[: braces.start()], glob[braces.end() :]
    return [each for option in braces[1].split(",") for each in _alternatives(before + option + after)]
