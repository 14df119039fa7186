"""The last layer for one label."""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Pooled, Start, Tensor, layer_name, serializable
from streamfit.layers.scaler import Scaler
from streamfit.protocol.features import Features

_LARGEST_LOGIT = 15.0
"""Beyond this, a float32 takes the chance for 1."""


@serializable
class Output(Pooled):
    """Turns scores, shaped (rows, label size), into a label's prediction: a chance, one for each class, or a number.

    A number is learned in units of its running deviation, so its scale does not matter, even beside other labels.
    The layer trains what feeds it by itself, in a model that `compiled` has made.
    """

    def __init__(self, features: Features, label: str, start: Start = None, **keywords: Any) -> None:
        start = {key: list(each) for key, each in (start or {}).items() if key == features.labels[label].column}
        arguments = {"features": Features({}, {label: features.labels[label]}), "label": label, "start": start}
        super().__init__(arguments, **{"name": layer_name("predict", label)} | keywords)
        self.label_name, self.task, self.size = label, features.labels[label].task, features.labels[label].size
        self.__dict__["label"] = features.labels[label]
        self.scaler = None
        if self.task == "regression":  # a mean that moved fast would answer the same errors as the model does
            self.scaler = Scaler(
                [features.labels[label].column], start, limit=100, far=8, start_rows=20_000, name="scaler"
            )

    def call(self, scores: Tensor, training: bool | None = None) -> Tensor:
        scores = tf.cast(scores, tf.float32)
        self._keep(training, scores)
        return self._prediction(self._link(scores))

    def compute_output_spec(self, *inputs: Any, **keywords: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, self.size))

    def learn(self, labels: Tensor, weights: Tensor) -> Tensor:
        """Returns a loss of zero, whose gradients train the layers before this one. It follows a call in training."""
        (scores,), (targets, weights) = self._kept(), self._targets(labels, weights)
        if self.task == "regression":
            losses = (scores - targets) ** 2 / 2
        elif self.task == "binary":
            losses = tf.nn.sigmoid_cross_entropy_with_logits(targets, scores)
        else:
            losses = -targets * tf.nn.log_softmax(scores)
        loss = tf.reduce_mean(tf.reduce_sum(weights * losses, 1))
        return loss - tf.stop_gradient(loss)

    def _keep(self, training: bool | None, *tensors: Any) -> None:
        self.__dict__["pending"] = tensors if training else None

    def _kept(self) -> tuple[Any, ...]:
        return self.__dict__.pop("pending")

    def _link(self, scores: Tensor) -> Tensor:
        if self.task == "binary":
            return tf.sigmoid(tf.clip_by_value(scores, -_LARGEST_LOGIT, _LARGEST_LOGIT))
        return tf.nn.softmax(scores) if self.task == "classes" else scores

    def _prediction(self, linked: Tensor) -> Tensor:
        if self.scaler:
            mean, deviation = self.scaler.moments()
            linked = mean + deviation * linked
        return tf.stop_gradient(linked)

    def _targets(self, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The labels as `_link` would give them, and a column of the rows' weights."""
        labels = tf.reshape(tf.cast(labels, tf.float32), [-1, 1])
        weights = tf.ones_like(labels) * (1.0 if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1, 1]))
        if self.task == "classes":
            return tf.one_hot(tf.cast(labels[:, 0], tf.int32), self.size), weights
        if not self.scaler:
            return labels, weights
        counts = weights != 0  # such a row's label may only fill its place
        weights *= tf.sign(self.scaler.moments()[1])  # until the label has varied, only its mean is learned
        return self.scaler(tf.where(counts, labels, math.nan), training=True), weights
