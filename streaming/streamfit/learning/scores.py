"""Progressive validation: the model's metrics over the last micro-batch, and over all of them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class Scores:
    """Keras's metrics keep sums, so their variables can be added over nodes and over batches."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables = model.metrics_variables
        self._totals = [np.zeros(variable.shape) for variable in self._variables]
        specs = [tf.TensorSpec(variable.shape, tf.float64) for variable in self._variables]
        self._evaluate = tf.function(self._results, input_signature=[specs])
        # Totals saved under another set of metrics are left behind.
        layout = repr([(each.name, tuple(each.shape)) for each in self._variables])
        layout += repr(sorted(self._evaluate.get_concrete_function().structured_outputs))
        self._prefix = f"metrics/{hashlib.sha256(layout.encode()).hexdigest()[:8]}"

    def add(self, sums: Sequence[Any]) -> tuple[dict[str, float], dict[str, float]]:
        """Takes one batch's variables, and gives its scores and the overall ones."""
        batch = [np.asarray(each, np.float64) for each in sums]
        if all(np.isfinite(each).all() for each in batch):
            self._totals = [np.asarray(total + each) for total, each in zip(self._totals, batch, strict=True)]
        return self._report(batch), self._report(self._totals)

    def save(self) -> dict[str, np.ndarray]:
        return {f"{self._prefix}/{index:05}": total for index, total in enumerate(self._totals)}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._totals = [arrays.get(key, np.zeros_like(total)) for key, total in self.save().items()]

    def _results(self, values: Sequence[Any]) -> dict[str, Any]:
        for variable, value in zip(self._variables, values, strict=True):
            variable.value.assign(tf.cast(value, variable.dtype))
        return dict(self._model.get_metrics_result())

    def _report(self, values: Sequence[np.ndarray]) -> dict[str, float]:
        """A metric with a value for each class is given as their mean."""
        results = {name: float(np.mean(value)) for name, value in self._evaluate(list(values)).items()}
        return {name: value for name, value in results.items() if math.isfinite(value)}
