"""The ring's exchanges, as operations on tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from streamfit.cluster.ring import Ring
from streamfit.learning import Tensor


class Group:
    """The nodes that train one model, as one of them sees them. Its exchanges can be traced, but not by XLA."""

    def __init__(self, ring: Ring | None = None) -> None:
        self.ring = ring or Ring()
        self.rank, self.size = self.ring.rank, self.ring.size
        # A Python operation lasts only as long as the function that traced it, so these are kept here.
        self._all_reduce = tf.function(self._reduce_flat, autograph=False)
        self._all_gather = tf.function(self._gather_rows, autograph=False, reduce_retracing=True)

    def reduce(self, tensors: Sequence[Tensor], dtype: tf.DType, merge: np.ufunc = np.add) -> list[Tensor]:
        """Combines tensors of fixed shapes, in one message."""
        if not tensors:
            return []
        return unpack(self._all_reduce(pack(tensors, dtype), merge.__name__), tensors)

    def gather(self, slices: Sequence[tf.IndexedSlices], dtype: tf.DType) -> list[tf.IndexedSlices]:
        """Every node's slices in the order of their ranks, unmerged."""
        if not slices:
            return []
        indices, values = self._all_gather(
            [tf.cast(each.indices, tf.int32) for each in slices], [tf.cast(each.values, dtype) for each in slices]
        )
        return [
            tf.IndexedSlices(
                tf.cast(tf.reshape(flat, [-1, *each.values.shape[1:]]), each.dtype), rows, each.dense_shape
            )
            for each, rows, flat in zip(slices, indices, values, strict=True)
        ]

    def gather_arrays(self, *arrays: np.ndarray) -> list[list[np.ndarray]]:
        """Each node's arrays, flattened, outside a graph. One message carries the sizes and then the bytes."""
        sizes = np.array([each.nbytes for each in arrays], np.int64)
        messages = self.ring.all_gather(np.concatenate([each.ravel().view(np.uint8) for each in (sizes, *arrays)]))
        nodes = [np.split(each[sizes.nbytes :], each[: sizes.nbytes].view(np.int64).cumsum()) for each in messages]
        return [[piece.view(each.dtype) for piece, each in zip(node, arrays, strict=False)] for node in nodes]

    def _reduce_flat(self, flat: Tensor, merge: str) -> Tensor:
        return tf.numpy_function(lambda mine: self.ring.all_reduce(mine, getattr(np, merge)), [flat], flat.dtype)

    def _gather_rows(self, indices: list[Tensor], values: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        tensors = [*indices, *values]
        gathered = tf.numpy_function(self._concatenate, tensors, [each.dtype for each in tensors])
        flat = [tf.reshape(each, [-1]) for each in gathered]
        return flat[: len(indices)], flat[len(indices) :]

    def _concatenate(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return [np.concatenate(pieces) for pieces in zip(*self.gather_arrays(*arrays), strict=True)]


def pack(tensors: Sequence[Tensor], dtype: tf.DType) -> Tensor:
    """Lays tensors end to end."""
    return tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0)


def unpack(flat: Tensor, like: Sequence[Tensor | tf.TensorSpec]) -> list[Tensor]:
    """Undoes `pack`."""
    pieces = tf.split(flat, [each.shape.num_elements() for each in like])
    return [tf.cast(tf.reshape(piece, each.shape), each.dtype) for piece, each in zip(pieces, like, strict=True)]
