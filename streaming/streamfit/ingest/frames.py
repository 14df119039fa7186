"""Checks and sends rows that Spark holds as typed columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.splits import Key, SparkPartition, SplitReport
from streamfit_connectors.records.conform import conform

ORIGIN = "_origin"
"""A struct of `place`, which names a split, and `position` within it."""


def partition_number() -> int:
    from pyspark import TaskContext

    task = TaskContext.get()
    return task.partitionId() if task else 0


def send_frame(batches: Iterable[pa.RecordBatch], routing: BatchRouting, job: int = 0) -> None:
    """Rows with an origin are ordered by it, and others by partition."""
    partition = partition_number()
    splits: dict[Key, SplitReport] = {}
    with routing.sender() as sender:
        for batch in batches:
            for place, positions, rows in _by_origin(batch):
                # A shuffle may spread one place over several partitions, and each part must count.
                key = (job, partition) if place is None else (place, job, partition)
                split = splits.get(key) or splits.setdefault(key, sender.open(key, place))
                are_offsets = isinstance(place, str) and positions is not None
                if positions is None:
                    positions = np.arange(rows.num_rows) + split.consumed
                checked = conform(rows, routing.columns, positions=positions)
                if are_offsets:
                    split.cover(positions)
                    split.extend_tail(checked.positions, positions[~np.isin(positions, checked.positions)])
                split.account(checked, SparkPartition(partition) if place is None else place)
                sender.send(split, checked.rows)
        sender.report(*splits.values() or [sender.open((job, partition))])


def _by_origin(batch: pa.RecordBatch) -> Iterator[tuple[Any, np.ndarray | None, pa.RecordBatch]]:
    if ORIGIN not in batch.schema.names:
        yield None, None, batch
        return
    origins, rows = batch.column(ORIGIN), batch.drop_columns([ORIGIN])
    places = pc.dictionary_encode(pc.struct_field(origins, "place"), null_encoding="encode")
    positions = pc.struct_field(origins, "position")
    numbers = None if positions.null_count else positions.to_numpy()
    if len(places.dictionary) == 1:
        yield places.dictionary[0].as_py(), numbers, rows
        return
    for index, place in enumerate(places.dictionary.to_pylist()):
        chosen = np.flatnonzero(places.indices.to_numpy() == index)
        yield place, None if numbers is None else numbers[chosen], rows.take(chosen)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
