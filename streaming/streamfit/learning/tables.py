"""Large embeddings, whose steps, exchanges and commits cost only as much as the rows that they touch.

Keras reads a whole variable to look up or update some of its rows, and TensorFlow then copies it.
"""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from streamfit.layers.optimizer import OnlineAdagrad, merged, row_rule
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.objective import has_own_step
from streamfit.protocol.errors import ConfigError

LARGE_BYTES = 1 << 20
_UNSAVED, _TOUCHED, _UNSHARED = 1, 2, 3
"""A row's marks: changed since the last snapshot, in this batch, and since the last averaging."""
_WHOLE_TABLE_OPTIONS = (
    *("weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema"),
    *("gradient_accumulation_steps", "loss_scale_factor", "momentum", "amsgrad"),
)
Rule = Callable[[keras.Optimizer, list[Tensor], Tensor, Callable[[], Tensor]], tuple[Tensor, list[Tensor]]]
"""From the optimizer, the rows' slots, and the sums of their gradients and of their squares: a step and new slots."""


def _sgd(
    optimizer: keras.Optimizer, slots: list[Tensor], gradient: Tensor, squares: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    return gradient, []


def _adagrad(
    optimizer: keras.Optimizer, slots: list[Tensor], gradient: Tensor, squares: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """As in Keras, each use of a row is squared apart."""
    accumulator = slots[0] + squares()
    return gradient / tf.sqrt(accumulator + optimizer.epsilon), [accumulator]


def _lazy_adam(
    optimizer: keras.Optimizer, slots: list[Tensor], gradient: Tensor, squares: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    first = slots[0] + (gradient - slots[0]) * (1 - optimizer.beta_1)
    second = slots[1] + (tf.square(gradient) - slots[1]) * (1 - optimizer.beta_2)
    correction = tf.sqrt(1 - optimizer.beta_2**step) / (1 - optimizer.beta_1**step)
    return correction * first / (tf.sqrt(second) + optimizer.epsilon), [first, second]


_RULES: dict[type, Rule] = {
    keras.optimizers.SGD: _sgd,
    keras.optimizers.Adagrad: _adagrad,
    keras.optimizers.Adam: _lazy_adam,
    OnlineAdagrad: _adagrad,
}


class SparseEmbedding:
    """A large `Embedding` that is read and updated by the row, and that marks the rows which change."""

    def __init__(self, layer: keras.layers.Embedding, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self._rule = _RULES[type(optimizer)]
        self.weight = keras_compat.embedding_weight(layer)
        self._own_rule = row_rule(self.weight)
        if isinstance(optimizer, OnlineAdagrad):
            self.slots: list[keras.Variable] = [] if self._own_rule else [optimizer.accumulator_of(self.weight)]
        else:
            self.slots = keras_compat.slots_of(optimizer, self.weight)
        self._needs_sums = self._rule is _lazy_adam or bool(self._own_rule)
        with tf.device("CPU:0"):
            self.marks = tf.Variable(tf.zeros([layer.input_dim], tf.uint8), trainable=False)
        if self._needs_sums:
            self._places = tf.Variable(tf.zeros([layer.input_dim], tf.int32), trainable=False)
            """For each row, one of its places among the ids of the last step that used it."""

        def look_up(inputs: Tensor) -> Tensor:
            ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
            rows = tf.gather(keras_compat.uncast_value(self.weight), tf.where(ids < 0, ids + layer.input_dim, ids))
            return tf.cast(rows, layer.compute_dtype)

        vars(layer)["call"] = look_up

    @property
    def variables(self) -> list[keras.Variable]:
        return [self.weight, *self.slots]

    def apply(self, gradient: Tensor, in_xla: bool) -> None:
        """Updates the rows, before the optimizer counts the step. A table with another use gets a dense gradient."""
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(gradient, tf.range(self.weight.shape[0]))
        rows, values = tf.cast(gradient.indices, tf.int32), gradient.values
        if not in_xla:
            self._update(*merged(rows), values)
        elif self._needs_sums:
            self._update(rows, self._summing(rows), values)
        else:  # XLA scatters in order, so the uses of a row need no merging
            for accumulator in self.slots:
                accumulator.value.scatter_add(tf.IndexedSlices(tf.square(values), rows))
                values /= tf.sqrt(tf.gather(accumulator.value, rows) + self._optimizer.epsilon)
            self.weight.value.scatter_sub(tf.IndexedSlices(self._scaled(values), rows))
        self._mark(rows, _UNSHARED)

    def _update(self, rows: Tensor, summed: Callable[[Tensor], Tensor], values: Tensor) -> None:
        """A row may be listed several times, if `summed` gives the same for each."""
        weights, *before = (tf.gather(each.value, rows) for each in self.variables)
        if self._own_rule:
            after = [self._own_rule(weights, summed(values), self._scaled(tf.ones([])))]
        else:
            step, slots = self._rule(self._optimizer, before, summed(values), lambda: summed(tf.square(values)))
            after = [weights - self._scaled(step), *slots]
        for variable, new in zip(self.variables, after, strict=True):
            variable.value.scatter_update(tf.IndexedSlices(new, rows))

    def _summing(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """Gives each use of a row the sum over all its uses. Unlike `tf.unique`, it keeps shapes fixed for XLA."""
        self._places.scatter_update(tf.IndexedSlices(tf.range(tf.size(rows)), rows))
        places = tf.gather(self._places, rows)
        return lambda each: tf.gather(tf.math.unsorted_segment_sum(each, places, tf.size(rows)), places)

    def _scaled(self, step: Tensor) -> Tensor:
        return tf.cast(self._optimizer.learning_rate, step.dtype) * step

    def begin_batch(self) -> None:
        self.marks.assign(tf.minimum(self.marks, _UNSAVED))

    def mark_saved(self) -> None:
        self.marks.assign(tf.zeros(self.marks.shape, tf.uint8))

    def unsaved(self) -> Tensor:
        """The rows that have changed since `mark_saved`, in however many batches."""
        return tf.cast(tf.where(self.marks.read_value())[:, 0], tf.int32)

    def touched(self) -> Tensor:
        """The rows that this batch has changed, on this node or on one whose change it has taken in."""
        return tf.cast(tf.where(self.marks.read_value() >= _TOUCHED)[:, 0], tf.int32)

    def unshared(self) -> Tensor:
        return tf.cast(tf.where(self.marks.read_value() == _UNSHARED)[:, 0], tf.int32)

    def mark_shared(self, rows: Tensor) -> None:
        """For a change that every node has made."""
        self._mark(rows, _TOUCHED)

    def touched_values(self) -> list[Tensor]:
        rows = self.touched()
        return [tf.gather(each.value, rows) for each in self.variables]

    def _mark(self, rows: Tensor, mark: int) -> None:
        self.marks.scatter_update(tf.IndexedSlices(tf.fill(tf.shape(rows), tf.constant(mark, tf.uint8)), rows))


def find_tables(model: keras.Model, lazy_adam: bool) -> list[SparseEmbedding]:
    """Returns the large embeddings, or none if the optimizer or the model's own step may move rows not looked up."""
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
    layers = {
        id(keras_compat.embedding_weight(each)): each for each in keras_compat.all_layers(model) if _is_large(each)
    }
    return [SparseEmbedding(layer, optimizer) for key, layer in layers.items() if key in learned]


def _is_large(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Embedding or not layer.built or layer.lora_enabled:
        return False
    weight = keras_compat.embedding_weight(layer)
    plain = weight.dtype == "float32" and weight.regularizer is None and weight.constraint is None
    return plain and (4 * layer.input_dim * layer.output_dim >= LARGE_BYTES or bool(row_rule(weight)))
