"""Files as DataFrames to be scored, decoded as a job decodes its source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamfit.driver.feeds.contents import contents
from streamfit.driver.feeds.decoding import Decoding
from streamfit.errors import InputError
from streamfit.learning.signature import Fields, from_fields
from streamfit.tasks.files import FileSplit, Opener
from streamfit.tasks.frames import spark_schema, with_origin
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.records.conform import arrow_type
from streamfit_connectors.records.contract import Column, Format, Reject
from streamfit_connectors.records.names import find_column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


class RejectLog:
    """Spark's way to merge what tasks report. It is keyed by file, so a task that runs again adds nothing."""

    def zero(self, _: Any) -> dict[str, Any]:
        return {}

    def addInPlace(self, ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        return ours | theirs


def read_files(
    spark: SparkSession, folder: Folder, names: Sequence[str], decoding: Decoding, trained_with: Fields | None
) -> tuple[list[DataFrame], Any]:
    """Transformed frames with `_origin`, and an accumulator of each file's undecodable records.

    A transform gets the types that it had in training, and nulls for columns that these files lack, as a label's.
    """
    inferred = decoding.complete(next(filter(None, (_infer(folder, name, decoding.decoder) for name in names)), []))
    if not inferred:
        raise InputError(f"No record in {folder.uri}/{names[0]} can be read in the job's `format`.")
    earlier = from_fields(trained_with or {})
    absent = [each for each in earlier if not find_column(each.name, (found.name for found in inferred))]
    columns = [each for each in earlier if each not in absent]
    columns += [each for each in inferred if not find_column(each.name, (known.name for known in columns))]

    rejects: Any = spark.sparkContext.accumulator({}, RejectLog())  # type: ignore[arg-type]
    sizes = {name: info.size for name in names if (info := folder.info(name)) and info.size}
    splits = [
        FileSplit(
            number, f"{folder.uri}/{name}", size, (0, size), str(local) if (local := folder.local_path(name)) else None
        )
        for number, (name, size) in enumerate(sizes.items())
    ]
    schema = spark_schema([*columns, *absent], place="string")
    frames = [
        frame.mapInArrow(partial(_decode, opener, decoding.decoder, columns, absent, rejects), schema)
        for frame, opener in contents(spark, splits)
    ]
    return [decoding.apply(frame) if decoding.transform else frame for frame in frames], rejects


def _infer(folder: Folder, name: str, decoder: Format) -> list[Column]:
    with folder.open(name) as file:
        return decoder.infer_file(file, f"{folder.uri}/{name}")


def _decode(
    opener: Opener, decoder: Format, columns: Sequence[Column], absent: Sequence[Column], log: Any, items: Iterator[Any]
) -> Iterator[pa.RecordBatch]:
    for split, file in opener(items):
        if isinstance(file, OSError):
            raise file
        rejects: list[Reject] = []
        for run in decoder.read_file(file, split.name, columns, split.span):
            rejects += run.rejects
            rows = run.rows
            for column in absent:
                rows = rows.append_column(column.name, pa.nulls(rows.num_rows, arrow_type(column)))
            yield with_origin(replace(run, rows=rows), pa.scalar(split.name), run.positions + 1)
        if rejects:
            log.add({split.name: rejects})
