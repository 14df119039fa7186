"""Cuts a step in two at its `IdEmbedding` layers, whose rows then reach it as further columns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import IdEmbedding
from streamfit.layers.id_index import NO_ID
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.objective import forward, has_own_step
from streamfit.learning.packing import Columns, column_specs, model_data, to_columns
from streamfit.learning.row_mixing import mixing_operation
from streamfit.protocol.arrays import Rows
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.schedule import steps_alone
from streamfit.protocol.schema import Signature


def id_embeddings(model: keras.Model) -> list[IdEmbedding]:
    return [each for each in keras_compat.all_layers(model) if isinstance(each, IdEmbedding)]


class IdColumns:
    """Works out the ids of each use of such a layer ahead of the steps, and plays their rows back to it."""

    def __init__(self, model: keras.Model, signature: Signature) -> None:
        self._columns = column_specs(signature)
        self._layers = id_embeddings(model)
        self.uses: list[IdEmbedding] = []
        self.specs: list[tf.TensorSpec] = []
        self._is_by_the_row = True
        for layer in self._layers:
            layer.__dict__["rows"] = partial(_found, layer)
        if self._layers:
            keys: list[Tensor] = []
            trace = tf.compat.v1.wrap_function(lambda *each: self._record(model, signature, each, keys), self._columns)
            inputs = trace.graph.inputs[: len(self._columns)]
            offered = trace.prune(inputs, keys).graph.inputs[: len(inputs)]
            self._read = [index for index, each in enumerate(offered) if each.consumers()] or [0]
            pruned = trace.prune([inputs[index] for index in self._read], keys)
            if any(each.type in ("ReadVariableOp", "ResourceGather") for each in pruned.graph.get_operations()):
                raise ConfigError(
                    "The ids that an IdEmbedding gets depend on a weight or on a random draw. They are looked up "
                    "ahead of the steps, so they may depend only on the columns."
                )
            wrapped = tf.function(lambda *columns: pruned(*columns), autograph=False)
            self._graph = wrapped.get_concrete_function(*(self._columns[index] for index in self._read))
            self.specs = [tf.TensorSpec((None, *each.shape[1:]), tf.int32) for each in keys]

    def keys(self, rows: Rows, step_plan: np.ndarray) -> list[np.ndarray]:
        """For each use, the ids of these rows."""
        if self._is_by_the_row:
            return self._keys(rows)
        steps = [self._keys(steps_alone(rows, step[None])[0]) for step in step_plan]
        return [_joined(pieces) for pieces in zip(*steps, strict=True)]

    @contextmanager
    def played_back(self, columns: Columns) -> Iterator[None]:
        """For a trace of one step. Without the further columns, as in scoring, the layers only look their ids up."""
        pending = deque(zip(self.uses, columns[len(self._columns) :], strict=False))

        def play(layer: IdEmbedding, inputs: Any, mask: Tensor, training: bool) -> Tensor:
            if not pending or pending[0][0] is not layer:
                raise ConfigError(f"The IdEmbedding `{layer.name}` must be called in the same way in every step.")
            rows = pending.popleft()[1]
            if rows.shape[1:].is_fully_defined():
                return rows
            return tf.ensure_shape(tf.slice(rows, [0] * rows.shape.rank, tf.shape(inputs)), inputs.shape)

        with keras_compat.overriding_all(self._layers if pending else [], "rows", play):
            yield

    def _keys(self, rows: Rows) -> list[np.ndarray]:
        count = len(rows[0])
        if not count:
            return [np.empty([0, *(size or 0 for size in each.shape[1:])], np.int64) for each in self.specs]
        read = to_columns([rows[index] for index in self._read], [self._columns[index] for index in self._read])
        keys = list(map(np.asarray, self._graph(*read)))
        for layer in (layer for layer, each in zip(self.uses, keys, strict=True) if each.shape[:1] != (count,)):
            raise ConfigError(f"The IdEmbedding `{layer.name}` must get one id or list of ids for each row.")
        return keys

    def _record(self, model: keras.Model, signature: Signature, columns: Columns, keys: list[Tensor]) -> None:
        x, y, weight = model_data(model, signature, columns)
        known = {each.op for each in keras.tree.flatten(x)}

        def record(layer: IdEmbedding, inputs: Any, mask: Tensor, training: bool) -> Tensor:
            keys.append(tf.identity(layer.keys(inputs, mask)))  # so that a column of ready keys counts as read
            if keys[-1].graph is not columns[0].graph:
                raise ConfigError(
                    f"The IdEmbedding `{layer.name}` is called within a loop, a branch or a `tf.function`."
                )
            self._is_by_the_row &= not mixing_operation(keras.tree.flatten(inputs), known)
            self.uses.append(layer)
            return tf.ones_like(keys[-1], tf.int32)

        with keras_compat.overriding_all(self._layers, "rows", record):
            if has_own_step(model):
                model.train_step(keras.utils.pack_x_y_sample_weight(x, y, weight))
            else:
                forward(model, x, y, weight, tf.shape(columns[0])[0], None)


def _found(layer: IdEmbedding, inputs: Any, mask: Tensor, training: bool) -> Tensor:
    """Reads the map itself, as the layer's own lookup table would have to be kept up at each step."""
    keys = layer.keys(inputs, mask)
    return tf.ensure_shape(tf.numpy_function(layer.map.find, [keys], tf.int32), keys.shape)


def _joined(pieces: tuple[np.ndarray, ...]) -> np.ndarray:
    widest = np.max([each.shape for each in pieces], axis=0)
    room = ([(0, 0), *((0, gap) for gap in (widest - each.shape)[1:])] for each in pieces)
    return np.concatenate([np.pad(each, gaps, constant_values=NO_ID) for each, gaps in zip(pieces, room, strict=True)])
