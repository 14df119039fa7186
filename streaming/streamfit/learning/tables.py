"""Large embeddings, whose steps, exchanges and commits cost only as much as the rows that they touch.

Keras reads a whole variable to look up or update some of its rows, and TensorFlow then copies it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning.objective import has_own_step
from streamfit.protocol.errors import ConfigError

LARGE_BYTES = 1 << 20
_TOUCHED, _UNSHARED = 1, 2
_WHOLE_TABLE_OPTIONS = (
    *("weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema"),
    *("gradient_accumulation_steps", "loss_scale_factor", "momentum", "amsgrad"),
)
Rule = Callable[[Any, list[Any], Any, Any], tuple[Any, list[Any]]]
"""From the optimizer, the rows' slots, and the sums of their gradients and of their squares: a step and new slots."""


def _sgd(optimizer: Any, slots: list[Any], gradient: Any, squares: Any) -> tuple[Any, list[Any]]:
    return gradient, []


def _adagrad(optimizer: Any, slots: list[Any], gradient: Any, squares: Any) -> tuple[Any, list[Any]]:
    """As in Keras, each use of a row is squared apart."""
    accumulator = slots[0] + squares()
    return gradient / tf.sqrt(accumulator + optimizer.epsilon), [accumulator]


def _lazy_adam(optimizer: Any, slots: list[Any], gradient: Any, squares: Any) -> tuple[Any, list[Any]]:
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    first = slots[0] + (gradient - slots[0]) * (1 - optimizer.beta_1)
    second = slots[1] + (tf.square(gradient) - slots[1]) * (1 - optimizer.beta_2)
    correction = tf.sqrt(1 - optimizer.beta_2**step) / (1 - optimizer.beta_1**step)
    return correction * first / (tf.sqrt(second) + optimizer.epsilon), [first, second]


_RULES: dict[type, tuple[Rule, tuple[str, ...]]] = {
    keras.optimizers.SGD: (_sgd, ()),
    keras.optimizers.Adagrad: (_adagrad, ("_accumulators",)),
    keras.optimizers.Adam: (_lazy_adam, ("_momentums", "_velocities")),
}


def merged(indices: Any, values: Any) -> tuple[Any, Callable[[Any], Any], Any]:
    """The distinct rows, a way to sum by them, and the values so summed. A scatter's sums would vary between nodes."""
    rows, places = tf.unique(tf.cast(indices, tf.int32))

    def summed(each: Any) -> Any:
        return tf.math.unsorted_segment_sum(each, places, tf.size(rows))

    return rows, summed, summed(values)


class SparseEmbedding:
    def __init__(self, layer: keras.layers.Embedding, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._rule, names = _RULES[type(optimizer)]
        self.weight = layer._embeddings
        self.slots = [getattr(optimizer, name)[optimizer._get_variable_index(self.weight)] for name in names]
        with tf.device("CPU:0"):
            self._marks = tf.Variable(tf.zeros([layer.input_dim], tf.uint8), trainable=False)

        def look_up(inputs: Any) -> Any:
            ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
            rows = tf.gather(self.weight._value, tf.where(ids < 0, ids + layer.input_dim, ids))
            return tf.cast(rows, layer.compute_dtype)

        vars(layer)["call"] = look_up

    @property
    def variables(self) -> list[keras.Variable]:
        return [self.weight, *self.slots]

    def apply(self, gradient: Any) -> None:
        """Comes before the optimizer counts the step. A gradient is dense if the table has another use as well."""
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(gradient, tf.range(self.weight.shape[0]))
        rows, summed, total = merged(gradient.indices, gradient.values)
        before = [tf.gather(slot.value, rows) for slot in self.slots]
        step, after = self._rule(self._optimizer, before, total, lambda: summed(tf.square(gradient.values)))
        for slot, values in zip(self.slots, after, strict=True):
            slot.value.scatter_update(tf.IndexedSlices(values, rows))
        self.weight.value.scatter_sub(tf.IndexedSlices(tf.cast(self._optimizer.learning_rate, step.dtype) * step, rows))
        self._mark(rows, _UNSHARED)

    def forget(self) -> None:
        self._marks.assign(tf.zeros(self._marks.shape, tf.uint8))

    def touched(self) -> Any:
        """Since `forget`, on this node or on one whose change it has taken in."""
        return tf.cast(tf.where(self._marks.read_value())[:, 0], tf.int32)

    def unshared(self) -> Any:
        return tf.cast(tf.where(self._marks.read_value() == _UNSHARED)[:, 0], tf.int32)

    def mark_shared(self, rows: Any) -> None:
        self._mark(rows, _TOUCHED)

    def touched_values(self) -> list[Any]:
        rows = self.touched()
        return [tf.gather(each.value, rows) for each in self.variables]

    def changes(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The touched rows of each variable and their values, by the variable's id."""
        rows = self.touched()
        return {id(each): (rows.numpy(), tf.gather(each.value, rows).numpy()) for each in self.variables}

    def _mark(self, rows: Any, mark: int) -> None:
        self._marks.scatter_update(tf.IndexedSlices(tf.fill(tf.shape(rows), tf.constant(mark, tf.uint8)), rows))


def find_tables(model: keras.Model, lazy_adam: bool) -> list[SparseEmbedding]:
    """None if the optimizer or the model's own step may move a row that no input has named."""
    optimizer = model.optimizer
    is_adam = type(optimizer) is keras.optimizers.Adam
    by_rows = type(optimizer) in _RULES and not any(getattr(optimizer, name, None) for name in _WHOLE_TABLE_OPTIONS)
    by_rows = by_rows and not has_own_step(model)
    if lazy_adam and not (by_rows and is_adam):
        raise ConfigError(
            "`lazy_adam` needs Keras's Adam with no weight decay, clipping, EMA, AMSGrad or accumulation, and a model "
            "without a train_step of its own."
        )
    if not by_rows or (is_adam and not lazy_adam):
        return []
    learned = {id(weight) for weight in model.trainable_weights}
    layers = {id(each._embeddings): each for each in model._flatten_layers() if _is_large(each)}
    return [SparseEmbedding(layer, optimizer) for key, layer in layers.items() if key in learned]


def _is_large(layer: Any) -> bool:
    if type(layer) is not keras.layers.Embedding or not layer.built or layer.lora_enabled:
        return False
    weight = layer._embeddings
    plain = weight.dtype == "float32" and weight.regularizer is None and weight.constraint is None
    return plain and 4 * layer.input_dim * layer.output_dim >= LARGE_BYTES
