"""A held-out file or directory as a batch, decoded and transformed as the source's records are."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from streamfit.protocol.ranges import Position
from streamfit.sources.batch import Batch
from streamfit.sources.choice import Attachment
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.directory import files_at
from streamfit.store.manifest import Manifest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def holdout_plan(spark: SparkSession, location: str, attached: Attachment) -> Callable[[Manifest], Batch]:
    """It is listed now, to refuse a wrong path at the start, and again each time."""
    files_at(spark, location, "`holdout`")

    def plan(head: Manifest) -> Batch:
        return FileBatch(Position(), attached.decoding, head, spark, *files_at(spark, location, "`holdout`"))

    return plan
