"""Turns staged Arrow batches into the arrays that a run of steps takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamfit_connectors.records.contract import Column


class RowQueue:
    """Reads a split's batches only when their rows are wanted, so that spilled ones stay on disk."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._splits: deque[Iterator[pa.RecordBatch]] = deque()
        self._rest: pa.RecordBatch | None = None

    def add(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._splits.append(batches)

    def take(self, count: int) -> list[np.ndarray]:
        arrays = [
            np.empty((count, *column.shape), object if column.dtype == "string" else column.dtype)
            for column in self._columns
        ]
        filled = 0
        while filled < count:
            batch = self._next()
            rows = min(count - filled, batch.num_rows)
            for array, values in zip(arrays, batch.slice(0, rows).columns, strict=True):
                array[filled : filled + rows] = _flat(values).reshape(rows, *array.shape[1:])
            self._rest = batch.slice(rows) if rows < batch.num_rows else None
            filled += rows
        return arrays

    def _next(self) -> pa.RecordBatch:
        while self._rest is None:
            if not self._splits:
                raise LookupError("this node was dealt fewer rows than their splits were sealed with")
            self._rest = next(self._splits[0], None)
            if self._rest is None:
                self._splits.popleft()
        return self._rest


def as_array(values: pa.Array, column: Column) -> np.ndarray:
    array = _flat(values).reshape(len(values), *column.shape)
    return array if column.dtype == "string" else array.astype(column.dtype, copy=False)


def _flat(values: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(values.type):
        values = values.flatten()
    if pa.types.is_string(values.type):
        values = values.view(pa.binary())  # TensorFlow would only encode it again
    return values.to_numpy(zero_copy_only=False)
