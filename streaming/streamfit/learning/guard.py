"""Keeps non-finite updates out of the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from streamfit.learning import Tensor


def is_float(variable: keras.Variable | Tensor) -> bool:
    return tf.as_dtype(variable.dtype).is_floating


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether every value is finite. It is exact, and costs two passes over each tensor."""
    checks = [tf.reduce_all(tf.math.is_finite(tf.convert_to_tensor(each))) for each in tensors if is_float(each)]
    return tf.reduce_all(checks) if checks else tf.constant(True)


def sums_finite(tensors: Iterable[Tensor]) -> Tensor:
    """The same in one pass, as a sum keeps any NaN or infinity. It also fails values whose sum overflows."""
    sums = [tf.cast(tf.reduce_sum(each), tf.float64) for each in tensors if is_float(each)]
    return tf.math.is_finite(tf.add_n(sums))


class SavedValues:
    """The values that variables have at this moment, or at this point of a graph."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._saved = [(variable, variable.value.read_value()) for variable in variables]

    def restore(self) -> None:
        for variable, value in self._saved:
            variable.value.assign(value)

    def restore_unless(self, condition: Tensor) -> None:
        """For XLA, in which a choice of values is cheaper than a branch."""
        for variable, value in self._saved:
            variable.value.assign(tf.where(condition, variable.value, value))


def either(condition: Tensor, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """`tf.cond` for branches that only have effects."""

    def branch(action: Callable[[], object]) -> Callable[[], Tensor]:
        def run() -> Tensor:
            action()
            return tf.constant(True)

        return run

    tf.cond(condition, branch(then), branch(otherwise))


def only_if(condition: Tensor, action: Callable[[], object]) -> None:
    """A branch for XLA, as a loop that runs at most once. For a `tf.cond`, XLA copies the variables that it changes."""

    def once(_: Tensor) -> list[Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, once, [condition])


def written_by(action: Callable[[], object], model: keras.Model) -> list[keras.Variable]:
    """The non-trainable weights that change. Tracing finds them, so a frozen backbone is not copied at every step."""
    variables = model.non_trainable_weights
    written: list[keras.Variable] = []

    def probe() -> None:
        # In this scope, Keras's regularisers see only the weights that it was given.
        with keras.StatelessScope([(each, each.value) for each in model.trainable_weights]) as scope:
            action()
        written[:] = [variable for variable in variables if scope.get_current_value(variable) is not None]

    if variables:
        tf.function(probe, autograph=False).get_concrete_function()
    return written
