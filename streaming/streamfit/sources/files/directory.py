"""A directory of drops as a Structured Streaming source. Spark only lists it; our tasks read the files."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from streamfit.config.sources import DirectorySource
from streamfit.protocol.errors import ConfigError
from streamfit.sources.batch import Batch
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.lag import DirectoryLagProbe
from streamfit.sources.files.tables import TableGuard, commit_states, current_files, find_tables
from streamfit.sources.query import StreamSource
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.filesystems.contract import Folder, is_hidden
from streamfit_connectors.filesystems.locations import open_folder, relative_to, without_globs
from streamfit_connectors.spark.logs import LoggedFile, QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", "._COPYING_")
_ANY_AGE = "10000000d"
"""Spark counts a file's age back from the newest one, so a single date in the future would hide all others."""


def is_finished(name: str) -> bool:
    return not name.endswith(UNFINISHED) and not any(map(is_hidden, name.split("/")))


def open_directory(spark: SparkSession, path: str, root: Folder) -> Folder:
    try:
        folder = open_folder(path, spark.sparkContext)
        if folder.info("") is None:
            raise ConfigError(f"source.path: {folder.uri} does not exist. Create the directory, or correct the path.")
        folder.names()
    except OSError as error:
        raise ConfigError(f"source.path: {path} cannot be listed as a directory: {error}") from None
    if f"{root.uri}/".startswith(f"{folder.uri}/") and is_finished(root.uri.removeprefix(folder.uri)):
        raise ConfigError(f"The checkpoint {root.uri} lies inside the source, and would be read as input. Move it.")
    return folder


def files_at(spark: SparkSession, location: str, what: str) -> tuple[Folder, list[str]]:
    """The finished files under a directory, or the one file that is named. Of a table, only its current files."""
    folder = open_folder(location, spark.sparkContext)
    try:
        folder.names()
    except NotADirectoryError:
        parent, _, name = folder.uri.rpartition("/")
        folder, names = open_folder(f"{parent}/", spark.sparkContext), [name] if folder.info("") else []
    else:
        names = current_files(find_tables(spark, folder), sorted(filter(is_finished, folder.walk())))
    if not names:
        raise ConfigError(f"{what} {location} is neither a file nor a directory with files.")
    return folder, names


def read_drops(
    spark: SparkSession, source: DirectorySource, folder: Folder, decoding: Decoding, log: QueryLog
) -> StreamSource:
    listing = (
        spark.readStream.format("binaryFile")
        .schema("path string, modificationTime timestamp, length long, content binary")
        .option("maxFilesPerTrigger", source.max_files_per_batch)
        .option("maxFileAge", _ANY_AGE)
        .option("recursiveFileLookup", "true")
        .option("pathGlobFilter", "{" + ",".join(_finished_globs()) + "}")
        .load(without_globs(folder.uri))
        .select("path")
    )

    guard = guard_of(spark, folder, log)

    def batch_of(names: Sequence[str], position: Position, head: Manifest) -> Batch:
        admitted, position = guard.admit(names, position, head)
        return FileBatch(position, decoding, head, spark, folder, admitted)

    def plan(_: DataFrame, position: Position, head: Manifest) -> Batch:
        position, logged = logged_files(log, position, head)
        names = (relative_name(folder, file.uri) for file in sorted(logged, key=lambda each: each[::-1]))
        # No glob keeps Spark out of a folder such as `_metadata`. A name outside the folder is reported as lost.
        return batch_of([name for name in names if is_finished(name) or name.startswith("/")], position, head)

    gauge = gauge_of(spark, folder, log, is_finished)
    return StreamSource(listing, plan, folder.uri, gauge, catch_up=partial(guard.catch_up, plan=partial(batch_of, ())))


def gauge_of(spark: SparkSession, folder: Folder, log: QueryLog, accepts: Callable[[str], bool]) -> DirectoryLagProbe:
    # Spark looks for a sink's log at the path as it is given, escapes included.
    committed = commit_states(spark, folder, follows_sink=without_globs(folder.uri) == folder.uri)
    return DirectoryLagProbe(folder, accepts, _newly_listed(folder, log), committed)


def guard_of(spark: SparkSession, folder: Folder, log: QueryLog) -> TableGuard:
    newly_listed, names = _newly_listed(folder, log), set[str]()

    def listed(head: Manifest) -> set[str]:
        names.update(newly_listed(head))
        return names

    return TableGuard(find_tables(spark, folder), folder, listed)


def _newly_listed(folder: Folder, log: QueryLog) -> Callable[[Manifest], dict[str, int]]:
    """Each call gives the dates of the files that have entered a commit since the call before."""
    seen = -1

    def since_last_call(head: Manifest) -> dict[str, int]:
        nonlocal seen
        end = -1 if head.position.end is None else head.position.end
        files = log.files(seen, end)
        seen = end
        return {relative_name(folder, file.uri): file.modified_ms for file in files}

    return since_last_call


def logged_files(log: QueryLog, position: Position, head: Manifest) -> tuple[Position, list[LoggedFile]]:
    """The batch's files, and its position with the offsets that they lie between."""
    assert position.batch is not None
    start = -1 if head.position.end is None else head.position.end
    (offset,) = log.end_offsets(position.batch)
    end = start if offset == "-" else json.loads(offset)["logOffset"]
    return position.model_copy(update={"start": start, "end": end}), log.files(start, end)


def relative_name(folder: Folder, uri: str) -> str:
    return relative_to(folder.uri, uri)


def _finished_globs() -> Iterator[str]:
    """`is_finished` for a file's own name. Of the hidden names, Spark itself lists Parquet's summary files."""
    for glob in _globs_not_ending_in(UNFINISHED):
        if glob.startswith("*[!"):
            yield from (f"[!_]{glob}", f"[!_{glob[3:]}", f"_*={glob}", f"_*={glob.partition(']')[2]}")
        elif not glob.startswith("_"):
            yield glob


def _globs_not_ending_in(suffixes: tuple[str, ...], tail: str = "") -> Iterator[str]:
    """Hadoop's globs cannot negate a word, so this lists each way for a name to end otherwise."""
    before = sorted({suffix[-len(tail) - 1] for suffix in suffixes if suffix.endswith(tail)})
    yield f"*[!{''.join(before)}]{tail}"
    if tail:
        yield tail
    for letter in before:
        if letter + tail not in suffixes:
            yield from _globs_not_ending_in(suffixes, letter + tail)
