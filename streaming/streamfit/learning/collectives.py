"""The group of nodes, and the fused exchanges within it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import tensorflow_server_pb2
from tensorflow.python.eager import context

from streamfit.learning import Tensor

_GROUP_KEY = 1
_SMALLEST_GATHER_BITS = 8


class Group:
    """The nodes that train one model, as one of them sees them.

    Every node must trace the same exchanges in the same order, because that order numbers them.
    No exchange has a timeout, which would hold two threads until it expired. The driver owns the deadlines.
    """

    def __init__(self, rank: int = 0, addresses: Sequence[str] = ("",)) -> None:
        self.rank = rank
        self.size = len(addresses)
        self._keys = itertools.count(64, 64)
        if self.size > 1:
            _join(rank, addresses)
            with tf.device("CPU:0"):
                self._order = tf.Variable(0.0, trainable=False)

    def reduce(self, tensors: Sequence[Tensor], dtype: tf.DType, merge: str = "Add") -> list[Tensor]:
        """Combines tensors of fixed shapes, in one message."""
        if not tensors:
            return []
        flat = tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0)
        with tf.device("CPU:0"):
            flat = tf.raw_ops.CollectiveReduceV2(
                input=flat, merge_op=merge, final_op="Id", **self._instance(next(self._keys))
            )
        pieces = tf.split(flat, [tensor.shape.num_elements() for tensor in tensors])
        return [
            tf.cast(tf.reshape(piece, tensor.shape), tensor.dtype)
            for piece, tensor in zip(pieces, tensors, strict=True)
        ]

    def gather(self, slices: Sequence[tf.IndexedSlices], counts: Tensor, dtype: tf.DType) -> list[tf.IndexedSlices]:
        """Every node's slices, unmerged. `counts[node, i]` is the length of that node's `slices[i]`."""
        if not slices:
            return []
        words_per_value = dtype.size // 4
        widths = [each.values.shape[1:].num_elements() * words_per_value for each in slices]
        words = tf.concat(
            [tf.cast(each.indices, tf.int32) for each in slices]
            + [tf.reshape(tf.bitcast(tf.cast(each.values, dtype), tf.int32), [-1]) for each in slices],
            0,
        )
        lengths = tf.concat([counts, counts * widths], 1)
        used = tf.reduce_sum(lengths, 1)
        gathered = self._gather_padded(words, tf.reduce_max(used))
        nodes = [
            tf.split(gathered[rank, : used[rank]], lengths[rank], num=2 * len(slices)) for rank in range(self.size)
        ]
        result = []
        for index, each in enumerate(slices):
            values = tf.concat([node[len(slices) + index] for node in nodes], 0)
            values = tf.bitcast(tf.reshape(values, [-1, 2]) if words_per_value == 2 else values, dtype)
            values = tf.cast(tf.reshape(values, [-1, *each.values.shape[1:]]), each.dtype)
            indices = tf.concat([node[index] for node in nodes], 0)
            result.append(tf.IndexedSlices(values, indices, each.dense_shape))
        return result

    def _gather_padded(self, words: Tensor, longest: Tensor) -> Tensor:
        """An instance keeps the shape that it first saw, so there is one for each power of two."""
        sizes = tf.constant([1 << bits for bits in range(_SMALLEST_GATHER_BITS, 31)])
        choice = tf.reduce_sum(tf.cast(sizes < longest, tf.int32))
        padded = tf.pad(words, [[0, sizes[choice] - tf.size(words)]])
        with tf.device("CPU:0"):
            gathered = tf.raw_ops.CollectiveGatherV2(input=padded, **self._instance(next(self._keys) + choice))
        return tf.reshape(gathered, [self.size, -1])

    def _instance(self, key: Tensor) -> dict[str, Any]:
        return {
            "group_size": self.size,
            "group_key": _GROUP_KEY,
            "instance_key": key,
            "ordering_token": [self._order.handle],
            "communication_hint": "ring",
        }


def _join(rank: int, addresses: Sequence[str]) -> None:
    """Starts TensorFlow's server without the coordination service, whose heartbeat ends a paused group."""
    runtime = context.context()
    runtime.configure_collective_ops(
        collective_leader="/job:worker/replica:0/task:0",
        scoped_allocator_enabled_ops=(),
        device_filters=(f"/job:worker/task:{rank}",),
    )
    runtime.enable_collective_ops(
        tensorflow_server_pb2.ServerDef(
            cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
            default_session_config=runtime.config,
            job_name="worker",
            task_index=rank,
            protocol="grpc",
        )
    )
    runtime.ensure_initialized()
