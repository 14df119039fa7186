"""Turns a model's numeric features into one well-scaled vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Configured, Start, Tensor, serializable
from streamfit.layers.scaler import Scaler
from streamfit.protocol.features import Features

FEW_NUMBERS = 32
"""With more single numbers than this, they are taken for measurements of one kind, and each gets just its z-score."""


def single_numbers(features: Features) -> list[str]:
    return features.of_kind("number", "number_or_id")


@serializable
class Numbers(Configured):
    """Gives each number its running z-score, with the tails drawn in, and a flag for whether it is missing.

    For each of `bends`, it adds the z-score's distance from that point, with which a linear model can fit a curve.
    A vector gives the z-score of each element, and a list of numbers that of their sum.
    """

    def __init__(self, features: Features, start: Start = None, bends: Sequence[float] = (), **keywords: Any) -> None:
        arguments = {"features": features, "start": {key: list(each) for key, each in (start or {}).items()}}
        super().__init__(arguments | {"bends": list(bends)}, **keywords)
        self._singles, self._vectors = single_numbers(features), features.of_kind("vector")
        self._lists, self._bends = features.of_kind("numbers"), tuple(bends)
        elements = [name for name in self._vectors for _ in range(features[name].size or 1)]
        names = [*self._singles, *elements, *self._lists]
        self._detailed = len(self._singles) if len(self._singles) <= FEW_NUMBERS else 0
        self.width = max(len(names) + self._detailed * (1 + len(bends)), 1)
        self.scaler = Scaler(names, start, limit=20, far=20, start_rows=2000, name="scaler") if names else None
        self.supports_masking = True
        self.__dict__["scaled_names"] = [f"{name}[{place - names.index(name)}]" for place, name in enumerate(names)]

    @property
    def value_names(self) -> list[str]:
        """What each place of the output stands for, which lets a migration move the weights that read it."""
        kinds = ["missing", *(f"bend {each}" for each in self._bends)]
        return [
            *self.scaled_names,
            *(f"{name} {kind}" for kind in kinds for name in self._singles[: self._detailed]),
        ] or [""]

    def call(self, inputs: Mapping[str, Tensor], training: bool | None = None) -> Tensor:
        if self.scaler is None:
            return tf.zeros([tf.shape(keras.tree.flatten(inputs)[0])[0], 1])
        columns = [tf.cast(tf.reshape(inputs[name], [-1, 1]), tf.float32) for name in self._singles]
        columns += [inputs[name] for name in self._vectors]
        for values in (inputs[name] for name in self._lists):
            columns.append(tf.reduce_sum(tf.where(tf.math.is_finite(values), values, 0.0), 1, keepdims=True))
        values = tf.concat(columns, 1)
        scores = 2 * tf.asinh(self.scaler(values, training=training) / 2)
        is_missing = tf.cast(~tf.math.is_finite(values[:, : self._detailed]), tf.float32)
        bent = [tf.abs(scores[:, : self._detailed] - bend) - abs(bend) for bend in self._bends]
        return tf.concat([scores, is_missing, *bent], 1)

    def compute_output_spec(self, inputs: Mapping[str, Tensor], training: bool | None = None) -> keras.KerasTensor:
        return keras.KerasTensor((None, self.width))

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None
