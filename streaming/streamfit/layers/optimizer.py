"""An optimizer for a model that never stops learning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Tensor, serializable

RowRule = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From some rows of a table, the sum of each one's gradients and the learning rate: their new values."""
_KEPT = 0.9999
_DENSE_RATE, _LARGEST_STEP = 2.8, 1 / 7


def set_row_rule(table: keras.Variable, rule: RowRule) -> None:
    table.streamfit_row_rule = rule


def row_rule(weight: keras.Variable) -> RowRule | None:
    return getattr(weight, "streamfit_row_rule", None)


def merged(indices: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The distinct rows, and a way to sum values by them. A scatter's sums would vary between nodes."""
    rows, places = tf.unique(tf.cast(indices, tf.int32))
    return rows, lambda each: tf.math.unsorted_segment_sum(each, places, tf.size(rows))


@serializable
class OnlineAdagrad(keras.optimizers.Optimizer):
    """Adagrad that slowly forgets, so that its steps never die away, and whose first steps are gentle.

    An embedding gets plain Adagrad, and the table of an `Effects` layer the rule that it brings.
    """

    epsilon = 1e-7

    def __init__(self, learning_rate: Any = 0.05, name: str = "online_adagrad", **keywords: Any) -> None:
        super().__init__(learning_rate, name=name, **keywords)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.__dict__["weights"] = list(variables)
            self.accumulators = [
                None if row_rule(each) else self.add_variable_from_reference(each, "accumulator") for each in variables
            ]

    def accumulator_of(self, weight: keras.Variable | tf.Variable) -> keras.Variable | None:
        return self.accumulators[self._place(weight)]

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        rate, accumulator = tf.cast(learning_rate, variable.dtype), self.accumulator_of(variable)
        if not isinstance(gradient, tf.IndexedSlices):
            assert accumulator is not None
            self.assign(accumulator, _KEPT * accumulator + gradient**2)
            step = tf.clip_by_value(gradient * tf.math.rsqrt(accumulator + self.epsilon), -_LARGEST_STEP, _LARGEST_STEP)
            self.assign_sub(variable, _DENSE_RATE * rate * step)
            return
        rows, summed = merged(gradient.indices)
        before, total = tf.gather(variable, rows), summed(gradient.values)
        if rule := row_rule(self.weights[self._place(variable)]):
            after = rule(before, total, rate)
        else:
            assert accumulator is not None
            self.assign_add(accumulator, tf.IndexedSlices(summed(gradient.values**2), rows))
            after = before - rate * total * tf.math.rsqrt(tf.gather(accumulator.value, rows) + self.epsilon)
        self.assign(variable, tf.IndexedSlices(after, rows))

    def _place(self, weight: keras.Variable | tf.Variable) -> int:
        return next(place for place, each in enumerate(self.weights) if weight is each or weight is each.value)
