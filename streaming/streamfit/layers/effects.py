"""What each id adds to a prediction, in the long run and of late."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Tensor, serializable
from streamfit.layers.fields import Inputs
from streamfit.layers.ids import Ids
from streamfit.layers.optimizer import set_row_rule
from streamfit.protocol.features import Features

PARTS = 4
"""For each value that is predicted, an id has a slow and a fast effect, and then the precision of each."""
_MOST_PRECISION = (5000.0, 8.0)
_KEPT = (1.0, 0.8)
"""The share of an effect that is left after a step that uses its id."""
_LARGEST_STEP = 2.0


@serializable
class Effects(Ids):
    """Gives each label's effects for a `Stack`, shaped (rows, fields, 4, label size), and a vector for each field.

    An effect moves by Newton's step: its gradient over the curvature that it has met. So a new id learns at once, and
    a common one stays steady. The fast effect forgets both. It needs `OnlineAdagrad`, which makes those steps.
    """

    def __init__(
        self,
        features: Features,
        embedding_dim: int = 0,
        capacity: int | None = None,
        bins: bool = False,
        pairs: bool = False,
        **keywords: Any,
    ) -> None:
        sizes = {name: label.size for name, label in features.labels.items()}
        values = sum(sizes.values())
        # The last column of a row with a vector is that vector's accumulator.
        width = PARTS * values + embedding_dim + bool(embedding_dim)
        super().__init__(features, width, capacity, bins, pairs, **keywords)
        del self.arguments["output_dim"], self.arguments["embeddings_initializer"]
        self.arguments["embedding_dim"] = embedding_dim
        self.__dict__["sizes"], self._values, self._embedding_dim = sizes, values, embedding_dim
        self.first_vector_column = PARTS * values
        predicted = [name for label in features.labels.values() for name in label.value_names]
        columns = [f"{part} {name}" for part in range(PARTS) for name in predicted]
        self.__dict__["column_names"] = [*columns, *map(str, range(embedding_dim)), *["squares"] * bool(embedding_dim)]
        for table in self.tables:
            set_row_rule(table.table.embeddings, partial(_stepped, values, self.count))

    def call(self, inputs: Inputs, training: bool | None = None) -> tuple[dict[str, Tensor], Tensor]:
        rows, factors = self.pooled(inputs, training)
        effects, precisions, rest = tf.split(rows, [2 * self._values, 2 * self._values, -1], 2)
        parts = tf.reshape(tf.concat([effects, precisions * factors], 2), [-1, self.count, PARTS, self._values])
        by_label = dict(zip(self.sizes, tf.split(parts, list(self.sizes.values()), 3), strict=True))
        return by_label, rest[..., : self._embedding_dim]

    def compute_output_spec(self, inputs: Inputs, training: bool | None = None) -> Any:
        effects = {name: keras.KerasTensor((None, self.count, PARTS, size)) for name, size in self.sizes.items()}
        return effects, keras.KerasTensor((None, self.count, self._embedding_dim))


def _stepped(values: int, fields: int, rows: Tensor, gradients: Tensor, rate: Tensor) -> Tensor:
    """The rows after a step. What a `Stack` gives as the gradient of a precision is the curvature."""
    effects, precisions, rest = tf.split(rows, [2 * values, 2 * values, -1], 1)
    slopes, curvatures, others = tf.split(gradients, [2 * values, 2 * values, -1], 1)
    most, kept = (tf.repeat(each, values) for each in (_MOST_PRECISION, _KEPT))
    precisions = precisions / (1 + curvatures / most) + curvatures
    # All fields answer the same error at once, so one that fills much of a minibatch must go only part of the way.
    steps = slopes / (0.1 / rate + precisions + 1.6 * math.sqrt(fields) * curvatures)
    columns = [effects * kept - tf.clip_by_value(steps, -_LARGEST_STEP, _LARGEST_STEP), precisions]
    if rest.shape[1]:
        squares = 0.999 * rest[:, -1:] + tf.reduce_mean(others[:, :-1] ** 2, 1, keepdims=True)
        columns += [rest[:, :-1] - 3 * rate * others[:, :-1] * tf.math.rsqrt(squares + 0.01), squares]
    return tf.concat(columns, 1)
