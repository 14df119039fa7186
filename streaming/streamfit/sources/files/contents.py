"""Gets the bytes of files to Python tasks unchanged, from the local disk or from any Hadoop file system."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from streamfit.ingest import files
from streamfit.ingest.files import FileSplit, Opener
from streamfit_connectors.filesystems.locations import without_globs

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

WHOLE_FILE_BYTES = 32 << 20
"""A Hadoop file up to this size reaches Python in one piece, and a larger one as a stream."""
_COMPRESSED = ("gz", "gzip", "bz2", "deflate", "lz4", "snappy", "zst", "zstd")
# The shading of Hadoop's client jars took this key for a class name, and renamed it.
_PASSTHROUGH_KEYS = ("io.compress.passthrough.extension", "org.apache.hadoop.shaded.io.compress.passthrough.extension")


def local_tasks(spark: SparkSession, splits: Sequence[FileSplit]) -> list[list[FileSplit]]:
    return files.pack(splits, spark.sparkContext.defaultParallelism)


def contents(spark: SparkSession, splits: Sequence[FileSplit]) -> Iterator[tuple[DataFrame, Opener]]:
    """Each opener turns its frame's Arrow batches into open splits."""
    if splits and splits[0].local_path:
        tasks = local_tasks(spark, splits)
        yield spark.range(0, len(tasks), 1, len(tasks)), partial(files.open_numbered_tasks, tasks)
        return
    plan: dict[str, list[FileSplit]] = {}
    for split in splits:
        plan.setdefault(split.name, []).append(split)
    if small := [without_globs(uri) for uri, pieces in plan.items() if pieces[0].size <= WHOLE_FILE_BYTES]:
        whole = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(small)
        yield whole.select("path", "content"), partial(files.open_whole, plan)
    large: dict[str, list[str]] = {}
    for uri in (uri for uri, pieces in plan.items() if pieces[0].size > WHOLE_FILE_BYTES):
        extension = uri.rpartition(".")[2]
        large.setdefault(extension if extension.lower() in _COMPRESSED else "", []).append(uri)
    for extension, uris in large.items():
        yield _as_raw_lines(spark, uris, extension), partial(files.open_spooled, plan)


def _as_raw_lines(spark: SparkSession, uris: list[str], compressed_extension: str) -> DataFrame:
    """Each file is one task, cut only at line feeds, and not decompressed whatever its name."""
    session = spark.newSession()
    for key in ("maxPartitionBytes", "openCostInBytes"):
        session.conf.set(f"spark.sql.files.{key}", str(1 << 50))
    options = {"lineSep": "\n", "recursiveFileLookup": "true"}
    if compressed_extension:
        options["io.compression.codecs"] = "org.apache.hadoop.io.compress.PassthroughCodec"
        options |= dict.fromkeys(_PASSTHROUGH_KEYS, f".{compressed_extension}")
    lines = session.read.options(**options).text(list(map(without_globs, uris)))
    return lines.selectExpr("cast(value as binary) as line", "_metadata.file_path as path")
