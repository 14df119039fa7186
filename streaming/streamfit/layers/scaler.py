"""A running mean and standard deviation, which survive outliers and follow a change of units."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers.base import Pooled, Start, Tensor
from streamfit.protocol.features import LARGEST

_WINDOW_ROWS = 50_000
_RECENT_ROWS = 512
_SETTLED_ROWS = 256
_NEW_UNITS = math.log(50)
"""It starts afresh when the recent values' usual size is this far from the earlier ones'."""
_ROWS_TO_MEASURE = 32
_COUNT, _MEAN, _DEVIATION, _SIZED, _SIZE, _RECENT_SIZE, _FAR = range(7)


class Scaler(Pooled):
    """Standardises columns of numbers by the rows before this minibatch.

    A value counts up to `limit` deviations. It starts afresh when most recent values are over `far` deviations off.
    What `start` gives weighs as much as `start_rows` of the stream's rows.
    """

    def __init__(
        self, names: Sequence[str], start: Start, limit: float, far: float, start_rows: int, **keywords: Any
    ) -> None:
        super().__init__({}, **keywords)
        self._limit, self._far = limit, far
        state = np.zeros((7, len(names)), np.float32)
        for place, name in enumerate(names):
            if name in (start or {}):
                mean, deviation = _mean_and_deviation(name, (start or {})[name])
                size = math.log(abs(mean) + deviation or 1)
                state[:, place] = start_rows, mean, deviation, 1, size, size, 0
        self.state = self.add_weight(state.shape, keras.initializers.Constant(state), trainable=False, name="moments")
        self.built = True

    def moments(self) -> tuple[Tensor, Tensor]:
        """The deviation is 0 until a column has varied."""
        state = tf.convert_to_tensor(self.state)
        return state[_MEAN], state[_DEVIATION]

    def is_unsettled(self) -> Tensor:
        """Whether the next minibatch is going to replace the moments."""
        return tf.convert_to_tensor(self.state)[_COUNT] == 0

    def call(self, values: Tensor, training: bool | None = None) -> Tensor:
        """Gives 0 for a value that is not finite."""
        (mean, deviation), is_known = self.moments(), tf.math.is_finite(values)
        values = tf.where(is_known, tf.clip_by_value(values, -LARGEST, LARGEST), 0.0)
        reach = tf.where(deviation > 0, self._limit * deviation, 2 * LARGEST)
        offsets = tf.where(is_known, tf.clip_by_value(values - mean, -reach, reach), 0.0)
        if training:
            logs = tf.math.log(tf.where(values == 0, 1.0, tf.abs(values)))
            is_far = tf.cast((deviation > 0) & (tf.abs(offsets) >= self._far * deviation), tf.float32)
            terms = [tf.cast(is_known, tf.float32), offsets, offsets**2, tf.cast(values != 0, tf.float32), logs, is_far]
            self.pool(tf.stack([tf.reduce_sum(each, 0) for each in terms]))
        return tf.math.divide_no_nan(offsets, deviation)

    def fold(self, *sums: Tensor) -> None:
        count, mean, before, sized, size, recent, far = tf.unstack(tf.convert_to_tensor(self.state))
        rows, offsets, squares, nonzero, logs, far_rows = tf.unstack(sums[0])
        over = tf.math.divide_no_nan
        count = tf.minimum(count, tf.where(before > 0, float(_WINDOW_ROWS), 1.0))  # a constant past says little
        rate, shift = over(rows, count + rows), over(offsets, rows)
        spread = tf.maximum(over(squares, rows) - shift**2, 0)
        # Around a mean that is far off, a float32 loses the spread. Then the next step measures it.
        spread = tf.where((count == 0) & (spread < 1e-4 * shift**2), 0.0, spread)
        mean += rate * shift
        deviation = tf.sqrt((1 - rate) * (before**2 + rate * shift**2) + rate * spread)
        deviation = tf.where(deviation > 1e-6 * tf.abs(mean), deviation, 0.0)
        # With no deviation yet, nothing has limited an outlier. So these moments serve for one step only.
        count = tf.where((before == 0) & (deviation > 0) & (rows >= _ROWS_TO_MEASURE), 0.0, count + rows)

        size += over(logs - nonzero * size, sized + nonzero)
        recent += over(logs - nonzero * recent, tf.minimum(sized, _RECENT_ROWS) + nonzero)
        sized = tf.minimum(sized + nonzero, _WINDOW_ROWS)
        far += (far_rows - rows * far) / (_SETTLED_ROWS / 2 + rows)
        has_moved = (far > 0.5) | ((sized >= _SETTLED_ROWS) & (tf.abs(recent - size) > _NEW_UNITS))
        self.state.assign(tf.where(has_moved, 0.0, tf.stack([count, mean, deviation, sized, size, recent, far])))


def _mean_and_deviation(name: str, given: Any) -> tuple[float, float]:
    is_pair = isinstance(given, Sequence) and len(given) == 2 and all(isinstance(each, int | float) for each in given)
    if not (is_pair and math.isfinite(sum(given)) and given[1] >= 0):
        raise ValueError(f"`start` must give {name!r} a mean and a standard deviation, as in [20, 5.5], not {given!r}.")
    return max(min(given[0], LARGEST), -LARGEST), min(given[1], LARGEST)
