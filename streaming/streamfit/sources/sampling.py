"""Reads a source's first batch through a stream of its own, which leaves the job's checkpoint as it is."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from streamfit.cluster.halt import Halted, hide_from_py4j
from streamfit.config.sources import KafkaSource
from streamfit.protocol.errors import ClusterError
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.choice import Attachment, choose_feed
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")
_SAMPLE_RECORDS = 1000


def with_first_batch(
    spark: SparkSession,
    attached: Attachment,
    root: Folder,
    head: Manifest,
    timeout: float,
    action: Callable[[Batch, Manifest], T],
) -> T | None:
    """Calls `action` with the oldest input of a `[source]`, and `head` placed before it. None if there is no input."""
    sample: dict[str, Any] = {"kind": "files"}
    if isinstance(attached.source, KafkaSource):
        sample = {"starting": "earliest", "group": None, "max_records_per_batch": _SAMPLE_RECORDS}
    attached = replace(attached, source=attached.source.model_copy(update=sample), until_idle=True)
    scratch = f".check-{uuid.uuid4().hex}"
    feed = choose_feed(spark, attached, open_folder(f"{root.uri}/{scratch}", spark.sparkContext), 0)
    head = head.model_copy(update={"position": Position()})
    results: list[T] = []
    errors: list[BaseException] = []
    offered, done = threading.Event(), threading.Event()

    def accept(offer: PendingBatch) -> None:
        offered.set()
        try:
            results.append(action(offer.plan(head), head))
        except BaseException as error:
            errors.append(error)
        done.set()
        raise Halted  # one batch is enough

    hide_from_py4j()
    try:
        feed.check(head)
        feed.start(accept)
        deadline = time.monotonic() + timeout
        while not done.wait(0.1) and not feed.has_ended():
            if not offered.is_set() and time.monotonic() > deadline:
                raise ClusterError("Spark gave no batch within `stall_timeout`.")
    except ClusterError:
        if not done.is_set():
            raise
    finally:
        feed.stop()
        with suppress(OSError):
            root.delete(scratch)
    if errors:
        raise errors[0]
    return results[0] if results else None
