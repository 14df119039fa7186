"""Notices an index outside its table. XLA would take the nearest row, where the plain graph raises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import keras
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat


class IndexWatch:
    """Checks every gather in the step's own graph, and every `Embedding` in a loop or a branch of it."""

    def __init__(self, model: keras.Model) -> None:
        self._embeddings = [
            each for each in keras_compat.all_layers(model) if type(each).call is keras.layers.Embedding.call
        ]
        self._nested_fit = tf.Variable(True, trainable=False)

    @contextmanager
    def tracing(self, graph: tf.Graph) -> Iterator[Callable[[], Tensor]]:
        """Yields a function that says whether all indices that have been traced so far fit."""

        def watch(layer: keras.layers.Embedding, call: Callable[[], Tensor], ids: Tensor) -> Tensor:
            if (ids := tf.cast(ids, tf.int64) + 0).graph is not graph:
                fit = tf.reduce_all((ids >= -layer.input_dim) & (ids < layer.input_dim))
                self._nested_fit.assign(self._nested_fit & fit)
            return call()

        self._nested_fit.assign(True)
        with keras_compat.wrapping_calls(self._embeddings, watch):
            yield partial(self._all_fit, graph)

    def _all_fit(self, graph: tf.Graph) -> Tensor:
        checks = [self._nested_fit.read_value()]
        for operation in graph.get_operations():
            if (bounds := _bounds(operation)) is not None:
                indices = tf.cast(operation.inputs[1], tf.int64)
                checks.append(tf.reduce_all((indices >= 0) & (indices < tf.cast(bounds, tf.int64))))
        return tf.reduce_all(checks)


def _bounds(operation: tf.Operation) -> Tensor | None:
    """What a gather's indices must stay below."""
    match operation.type:
        case "GatherV2":
            return tf.shape(operation.inputs[0])[operation.inputs[2]]
        case "ResourceGather":
            return tf.raw_ops.VariableShape(input=operation.inputs[0])[operation.get_attr("batch_dims")]
        case "GatherNd":
            return tf.shape(operation.inputs[0])[: operation.inputs[1].shape[-1]]
        case "ResourceGatherNd":
            return tf.raw_ops.VariableShape(input=operation.inputs[0])[: operation.inputs[1].shape[-1]]
    return None
