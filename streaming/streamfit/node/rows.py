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
        if not count:
            return [np.empty((0, *column.shape), _dtype(column)) for column in self._columns]
        batches = []
        while count:
            batch = self._next()
            batches.append(batch.slice(0, count))
            self._rest = batch.slice(count) if count < batch.num_rows else None
            count -= batches[-1].num_rows
        return [
            _joined([_flat(batch.column(index)) for batch in batches], column)
            for index, column in enumerate(self._columns)
        ]

    def _next(self) -> pa.RecordBatch:
        while self._rest is None:
            if not self._splits:
                raise LookupError("this node was dealt fewer rows than their splits were sealed with")
            self._rest = next(self._splits[0], None)
            if self._rest is None:
                self._splits.popleft()
        return self._rest


def as_array(values: pa.Array, column: Column) -> np.ndarray:
    return _flat(values).reshape(len(values), *column.shape).astype(_dtype(column), copy=False)


def _joined(pieces: Sequence[np.ndarray], column: Column) -> np.ndarray:
    """Bytes stay bytes, since TensorFlow copies an array twice. `Learner` widens them."""
    dtype = np.uint8 if all(piece.dtype == np.uint8 for piece in pieces) else _dtype(column)
    return np.concatenate(pieces, dtype=dtype, casting="unsafe").reshape(-1, *column.shape)


def _dtype(column: Column) -> np.dtype:
    return np.dtype(object if column.dtype == "string" else column.dtype)


def _flat(values: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(values.type):
        values = values.flatten()
    if pa.types.is_string(values.type):
        values = values.view(pa.binary())  # TensorFlow would only encode it again
    return values.to_numpy(zero_copy_only=False)
