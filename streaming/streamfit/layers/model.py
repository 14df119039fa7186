"""The two ends of a model that is built from features."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from streamfit.features.columns import column_of
from streamfit.layers.base import Tensor, serializable
from streamfit.layers.metrics import LogitAUC
from streamfit.layers.optimizer import OnlineAdagrad, row_rule
from streamfit.layers.output import Output
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.features import Features

_LOSSES = {"binary": "binary_crossentropy", "classes": "sparse_categorical_crossentropy", "regression": "mse"}


def inputs(features: Features) -> dict[str, keras.KerasTensor]:
    """An Input for each feature, in the type and the shape in which it is fed."""
    if not features:
        raise ConfigError("No column is left to be a feature. Declare one in [features].")
    columns = (column_of(name, feature) for name, feature in features.items())
    return {each.name: keras.Input((None,) if each.ragged else each.shape, dtype=each.dtype) for each in columns}


def compiled(features: Features, inputs: Any, outputs: Mapping[str, Tensor], optimizer: Any) -> keras.Model:
    """The model with these outputs, one for each label, and with the usual loss and metrics of each label's task."""
    if not features.labels:
        raise ConfigError("This model needs a `label`: one or more columns, each of a number, a flag or a class.")
    losses = {name: _LOSSES[features.labels[name].task] for name in outputs}
    metrics = {name: _metrics(features.labels[name].task) for name in outputs}
    nested = [dict(each) if len(outputs) > 1 else next(iter(each.values())) for each in (outputs, losses, metrics)]
    with _unnamed_inputs():
        model = OnlineModel(inputs, nested[0])
    model.compile(optimizer, nested[1], metrics=nested[2])
    if any(map(row_rule, model.weights)) and not isinstance(model.optimizer, OnlineAdagrad):
        raise ConfigError("A model with an Effects layer needs the optimizer streamfit.layers.OnlineAdagrad.")
    return model


@contextmanager
def _unnamed_inputs() -> Iterator[None]:
    """The Inputs have no names, as a column's may be one that Keras refuses, or that a layer has. Keras warns of it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        yield


def _metrics(task: str) -> list[keras.Metric]:
    if task == "regression":
        return [keras.metrics.MeanSquaredError("mse"), keras.metrics.MeanAbsoluteError("mae")]
    if task == "binary":
        return [keras.metrics.BinaryCrossentropy("log_loss"), LogitAUC()]
    accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
    return [keras.metrics.SparseCategoricalCrossentropy("log_loss"), LogitAUC(), accuracy]


@serializable
class OnlineModel(keras.Model):
    """A functional model that shows each `Output` layer its label. The loss stays that of its predictions."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        with _unnamed_inputs():
            return super().from_config(config, custom_objects)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        for layer in self.layers:
            if training and isinstance(layer, Output) and vars(layer).get("pending"):
                own = (each[layer.label_name] if isinstance(each, Mapping) else each for each in (y, sample_weight))
                loss += layer.learn(*own)
        return loss
