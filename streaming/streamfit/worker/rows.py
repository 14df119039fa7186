"""Turns buffered Arrow batches into the arrays that a run of steps takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamfit.protocol.arrays import Rows, Texts
from streamfit_connectors.records.arrays import is_list
from streamfit_connectors.records.contract import Column

_RUN_BYTES = 16 << 20
_STRING_BYTES = 64


class RowQueue:
    """A node's rows in training order. Batches are read only when wanted, so that spilled ones stay on disk."""

    def __init__(self, columns: Sequence[Column], places: Sequence[int] | None = None) -> None:
        """`places` says where the batches have these columns, if they have others too."""
        self._columns = columns
        self._places = places or range(len(columns))
        self._splits: deque[Iterator[pa.RecordBatch]] = deque()
        self._rest: pa.RecordBatch | None = None

    def add(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._splits.append(batches)

    def take(self, count: int) -> Rows:
        batches = []
        while count:
            batch = self._next()
            batches.append(batch.slice(0, count))
            self._rest = batch.slice(count) if count < batch.num_rows else None
            count -= batches[-1].num_rows
        arrays: list[np.ndarray | Texts] = []
        lengths = []
        for index, column in zip(self._places, self._columns, strict=True):
            pieces = [batch.column(index) for batch in batches]
            if column.ragged:
                lengths.append(np.concatenate([np.empty(0, np.int32), *(steps_of(each, column) for each in pieces)]))
                arrays.append(_padded(_joined(pieces, column), lengths[-1], column))
            elif column.dtype == "string":
                arrays.append(_texts(pieces, column))
            else:
                arrays.append(_joined(pieces, column).reshape(-1, *column.shape))
        return [*arrays, *lengths]

    def _next(self) -> pa.RecordBatch:
        while self._rest is None:
            if not self._splits:
                raise LookupError("this node was sent fewer rows than their splits reported")
            self._rest = next(self._splits[0], None)
            if self._rest is None:
                self._splits.popleft()
        return self._rest


def steps_per_run(columns: Sequence[Column], workers: int, batch_size: int) -> int:
    """The most steps whose rows a node takes from its queue at once."""
    row = sum(each.size * (_STRING_BYTES if each.dtype == "string" else 4) for each in columns)
    return max(_RUN_BYTES * workers // (row * batch_size), 1)


def as_array(values: pa.Array, column: Column) -> np.ndarray:
    """A column's rows as one array. A ragged column is padded to its longest."""
    elements = _flat(values).astype(_dtype(column), copy=False)
    if column.ragged:
        return _padded(elements, steps_of(values, column), column)
    return elements.reshape(len(values), *column.shape)


def steps_of(values: pa.Array, column: Column) -> np.ndarray:
    """Each row's length in a ragged column."""
    return values.value_lengths().to_numpy() // column.step_size


def _padded(elements: np.ndarray, lengths: np.ndarray, column: Column) -> np.ndarray:
    longest = lengths.max(initial=0)
    rows = np.full((len(lengths), longest, *column.shape[1:]), b"" if column.dtype == "string" else 0, elements.dtype)
    rows[np.arange(longest) < lengths[:, None]] = elements.reshape(-1, *column.shape[1:])
    return rows


def _joined(pieces: Sequence[pa.Array], column: Column) -> np.ndarray:
    """Bytes stay bytes, since TensorFlow copies an array twice. The learner widens them."""
    if not (flat := [_flat(piece) for piece in pieces]):
        return np.empty(0, _dtype(column))
    dtype = np.uint8 if all(each.dtype == np.uint8 for each in flat) else _dtype(column)
    return flat[0].astype(dtype, copy=False) if len(flat) == 1 else np.concatenate(flat, dtype=dtype, casting="unsafe")


def _texts(pieces: Sequence[pa.Array], column: Column) -> Texts:
    flat = [(each.flatten() if is_list(each.type) else each).cast(pa.large_binary()) for each in pieces]
    _, offsets, data = (joined := pa.concat_arrays([pa.array([], pa.large_binary()), *flat])).buffers()
    edges, shape = np.frombuffer(offsets, np.int64, len(joined) + 1), (-1, *column.shape)
    return Texts(memoryview(data), edges[:-1].reshape(shape), np.diff(edges).reshape(shape))


def _dtype(column: Column) -> np.dtype:
    return np.dtype(object if column.dtype == "string" else column.dtype)


def _flat(values: pa.Array) -> np.ndarray:
    if is_list(values.type):
        values = values.flatten()
    if pa.types.is_string(values.type):
        values = values.view(pa.binary())  # TensorFlow would only encode it again
    return values.to_numpy(zero_copy_only=False)
