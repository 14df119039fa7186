"""Which files of a directory are input, and how Spark is made to list them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from streamfit.protocol.errors import ConfigError
from streamfit.sources.files.tables import current_files, find_tables
from streamfit_connectors.filesystems.contract import Folder, is_hidden
from streamfit_connectors.filesystems.locations import open_folder, relative_to, without_globs
from streamfit_connectors.spark.logs import QueryLog
from streamfit_connectors.spark.sessions import clone_session

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger("streamfit")
UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", "._COPYING_")
_ANY_AGE = "10000000d"
"""Spark counts a file's age back from the newest one, so a single date in the future would hide all others."""


def is_finished(name: str) -> bool:
    return not name.endswith(UNFINISHED) and not any(map(is_hidden, name.split("/")))


def open_directory(spark: SparkSession, path: str, root: Folder, section: str = "source") -> Folder:
    try:
        folder = open_folder(path, spark.sparkContext)
        if folder.info("") is None:
            if folder.has_directories:
                raise ConfigError(
                    f"{section}.path: {folder.uri} does not exist. Create the directory, or correct the path."
                )
            log.warning("%s.path: there is no file under %s now. If there should be, check it.", section, folder.uri)
        folder.names()
    except OSError as error:
        raise ConfigError(f"{section}.path: {path} cannot be listed as a directory: {error}") from None
    if f"{root.uri}/".startswith(f"{folder.uri}/") and is_finished(root.uri.removeprefix(folder.uri)):
        raise ConfigError(f"The checkpoint {root.uri} lies inside the {section}, and would be read as input. Move it.")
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


def listing_session(spark: SparkSession) -> SparkSession:
    """Returns a session for `listing_stream`. Keep it, as Spark holds a listener for each one that has run a query."""
    session = clone_session(spark)
    # Spark would keep each file's status, up to 250 MB of them, in a cache that a stream never reads.
    session.conf.set("spark.sql.hive.filesourcePartitionFileCacheSize", 0)
    return session


def listing_stream(spark: SparkSession, folder: Folder, max_files: int | None) -> DataFrame:
    """Returns a stream of the directory's finished files, whose contents Spark does not read."""
    return (
        spark.readStream.format("binaryFile")
        .schema("path string, modificationTime timestamp, length long, content binary")
        .options(**({"maxFilesPerTrigger": max_files} if max_files else {}))
        .option("maxFileAge", _ANY_AGE)
        .option("recursiveFileLookup", "true")
        .option("pathGlobFilter", "{" + ",".join(_finished_globs()) + "}")
        .load(_pattern(folder))
        .select("path")
    )


def listed_files(log: QueryLog, folder: Folder, after: int, through: int) -> dict[str, int]:
    """Returns the names and dates of the files that Spark has listed between two of its offsets."""
    return {relative_to(folder.uri, file.uri): file.modified_ms for file in log.files(after, through)}


def _pattern(folder: Folder) -> str:
    """Spark refuses a path that does not exist unless it is a glob, and under a glob it follows no sink's log."""
    may_vanish = not folder.has_directories and folder.info("_spark_metadata") is None
    return without_globs(folder.uri) + "/{/}" * may_vanish  # Hadoop expands these braces without listing anything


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
