"""Progressive validation: the model's metrics over the last micro-batch, over recent rows and over all."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.naming import numbered
from streamfit.learning.wiring import digest
from streamfit.store.layout import escaped

_AUTOMATIC_NUMBER = re.compile(r"(?<=^variable)_\d+$")
_DEFINING = ("thresholds", "threshold", "top_k", "k", "class_id")
"""The settings that tell two unnamed metrics of one class apart."""


class Scores:
    """The totals of the metrics' variables. Keras's metrics keep sums, so those add up over nodes and batches."""

    def __init__(self, model: keras.Model, window: int) -> None:
        self._window = window
        self._model = model
        self._variables = model.metrics_variables
        compiled = getattr(keras_compat.compiled_metrics(model), "metrics", ())
        owners = {id(each): metric for metric in (*model.metrics, *compiled) for each in metric.variables}
        self._owners = [id(owners.get(id(each))) for each in self._variables]
        self._totals = {span: [np.zeros(each.shape) for each in self._variables] for span in ("metrics", "recent")}
        specs = [tf.TensorSpec(variable.shape, tf.float64) for variable in self._variables]
        self._evaluate = tf.function(self._results, input_signature=[specs], autograph=False)
        self.names: list[str] = sorted(self._evaluate.get_concrete_function().structured_outputs)
        taken: Counter[str] = Counter()
        keys = [numbered(_key(owners.get(id(each)), each), taken) for each in self._variables]
        # Totals that were saved under another set of metrics are left behind.
        shapes = [tuple(each.shape) for each in self._variables]
        self._keys = [f"{digest([sorted(zip(keys, shapes, strict=True)), self.names])}/{key}" for key in keys]
        listed = repr([(each.name, tuple(each.shape)) for each in self._variables]) + repr(self.names)
        self._positional_keys = [f"{sha256(listed.encode()).hexdigest()[:8]}/{index:05}" for index in range(len(keys))]

    def add(self, sums: Sequence[Tensor], rows: int) -> dict[str, dict[str, float]]:
        """Takes one batch's variables, and gives its scores with the recent and the overall ones."""
        batch = [np.asarray(each, np.float64) for each in sums]
        # A metric that is not finite sits this batch out, with all its variables.
        unsound = {owner for owner, each in zip(self._owners, batch, strict=True) if not np.isfinite(each).all()}
        for span, fading in (("metrics", 1.0), ("recent", math.exp(-rows / self._window))):
            self._totals[span] = [
                total if owner in unsound else np.asarray(total * fading + each)
                for owner, total, each in zip(self._owners, self._totals[span], batch, strict=True)
            ]
        spans = {"scores": batch, "recent": self._totals["recent"], "overall": self._totals["metrics"]}
        return {name: self.of(values) for name, values in spans.items()}

    def save(self) -> dict[str, np.ndarray]:
        spans = self._totals.items()
        return {f"{span}/{key}": each for span, totals in spans for key, each in zip(self._keys, totals, strict=True)}

    def load(self, arrays: Mapping[str, np.ndarray], by_position: bool) -> None:
        keys = self._positional_keys if by_position else self._keys
        for span, totals in self._totals.items():
            totals[:] = [
                arrays.get(f"{span}/{key}", np.zeros_like(each)) for key, each in zip(keys, totals, strict=True)
            ]

    def _results(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        for variable, value in zip(self._variables, values, strict=True):
            variable.value.assign(tf.cast(value, variable.dtype))
        return dict(self._model.get_metrics_result())

    def of(self, values: Sequence[Tensor]) -> dict[str, float]:
        """Returns the finite scores of these variables. A metric with a value for each class gives their mean."""
        found = self._evaluate([np.asarray(each, np.float64) for each in values])
        results = {name: float(np.mean(value)) for name, value in found.items()}
        return {name: value for name, value in results.items() if math.isfinite(value)}


class Totals:
    """Some sums for each of these names, over all rows and over recent ones."""

    def __init__(self, group: str, names: Sequence[str], size: int, window: int) -> None:
        self._size, self._window = size, window
        self._keys = {span: [f"{group}/{span}/{escaped(name)}" for name in names] for span in ("recent", "overall")}
        self.load({})

    def add(self, sums: Sequence[Tensor], rows: int) -> dict[str, list[np.ndarray]]:
        """Takes one batch's, and gives them with the recent and the overall ones. Those not finite count as none."""
        batch = [
            each if np.isfinite(each).all() else np.zeros_like(each)
            for each in (np.asarray(own, np.float64) for own in sums)
        ]
        for span, fading in (("overall", 1.0), ("recent", math.exp(-rows / self._window))):
            self._totals[span] = [total * fading + each for total, each in zip(self._totals[span], batch, strict=True)]
        return {"scores": batch, **self._totals}

    def save(self) -> dict[str, np.ndarray]:
        return {
            key: each for span, keys in self._keys.items() for key, each in zip(keys, self._totals[span], strict=True)
        }

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._totals = {
            span: [arrays.get(key, np.zeros(self._size)) for key in keys] for span, keys in self._keys.items()
        }


def _key(metric: keras.Metric | None, variable: keras.Variable) -> str:
    """The metric's name, a hash of any defining settings, and the variable's name."""
    config = (
        metric.get_config() if metric and getattr(keras.metrics, type(metric).__name__, None) is type(metric) else {}
    )
    settings = [np.ravel(config[key]).tolist() for key in _DEFINING if config.get(key) is not None]
    name = escaped(metric.name if metric else "") + (f"({digest(settings)})" if settings else "")
    return f"{name}/{escaped(_AUTOMATIC_NUMBER.sub('', variable.name))}"
