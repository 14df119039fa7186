"""Measures the loss that predicting each label's running mean would have, for the driver to hold the model against.

It runs beside the training graph and touches no variable, so it cannot change what is learned.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor
from streamfit.learning.objective import has_own_loss, is_summed
from streamfit.learning.outputs import BINARY, SPARSE, ScoredOutput
from streamfit.learning.packing import column_specs, label_data, to_columns
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schema import Signature

log = logging.getLogger("streamfit")
_MOST_VALUES = 1 << 18
"""Of an output in one run of steps. Beyond that its rows are sampled, so that the cost stays small."""
_SMOOTHING = 0.01
"""The uniform share of a predicted probability. Without it, a very rare class would make any loss look large."""
_CATEGORICAL = {"categorical_crossentropy", "categorical_focal_crossentropy"}


class Baseline:
    """One node's estimate of that loss, from its own rows. The means start afresh with the node."""

    def __init__(
        self, model: keras.Model, signature: Signature, outputs: Sequence[ScoredOutput], batch_size: int
    ) -> None:
        self._model = model
        self._signature = signature
        self._batch_size = batch_size
        self._specs = column_specs(signature)
        uses = (*signature.labels.values(), signature.weight, *signature.output_weights.values())
        self._needed = {use.column for use in uses if use}
        self._outputs = _outputs_of(model, signature, outputs)
        self.begin()

    def begin(self) -> None:
        self._sums, self._rows = np.zeros(2), 0

    def add(self, columns: Rows) -> None:
        """Takes the rows of a run of steps."""
        if not (rows := len(columns[0])):
            return
        try:
            losses = self._losses(columns, rows) if self._outputs else None
        except Exception as error:  # a loss of the user's own may refuse a constant, and that must not end training
            log.warning("This model's loss has no baseline: %r", error)
            self._outputs, losses = [], None
        if losses is not None and np.isfinite(losses).all():
            self._sums += losses * rows
            self._rows += rows

    def finish(self) -> list[float] | None:
        """The batch's baseline loss and the lowest loss possible, on the scale of `step_losses`. None if unknown."""
        return (self._sums / self._rows).tolist() if self._rows else None

    def _losses(self, columns: Rows, rows: int) -> np.ndarray:
        stride = math.ceil(rows * max(each.size for each in self._outputs) / _MOST_VALUES)
        sample = [
            to_columns([each[::stride]], [self._specs[index]])[0] if index in self._needed else None
            for index, each in enumerate(columns)
        ]
        labels, weight = label_data(self._signature, sample)
        labels = keras.tree.flatten(labels)
        weights = keras.tree.flatten(weight) if keras.tree.is_nested(weight) else [weight] * len(labels)
        losses = np.sum([each.losses(labels[each.label], weights[each.label]) for each in self._outputs], axis=0)
        return losses * self._batch_size / math.ceil(rows / stride) if is_summed(self._model) else losses


class _Output:
    """An output that has a loss, and the running mean of its label."""

    def __init__(self, output: ScoredOutput) -> None:
        self.label, self.loss, self.loss_weight = output.label, output.loss, output.loss_weight
        self.shape, self.dtype = output.shape or (), tf.as_dtype(output.loss.dtype)
        self.size = math.prod(self.shape)
        self._kind, self._takes_logits = output.kind, output.takes_logits
        self._total, self._count = np.zeros(self.shape), 0
        self._lowest, self._highest = np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        self._graph: Any = None

    def losses(self, labels: Tensor, weight: Tensor) -> np.ndarray:
        """Adds the labels to the mean, and gives its loss on them and the lowest loss possible."""
        prediction = tf.constant(self._prediction(labels.numpy()), self.dtype)
        arguments = (labels, prediction, *([] if weight is None else [weight]))
        if self._graph is None:
            rows = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in (labels, *arguments[2:])]
            specs = [rows[0], tf.TensorSpec(self.shape, self.dtype), *rows[1:]]
            self._graph = tf.function(self._evaluate, autograph=False).get_concrete_function(*specs)
            if self._graph.variables:
                raise ValueError("it uses variables, which computing it again might change")
        return self._graph(*arguments).numpy().astype(np.float64) * self.loss_weight

    def _prediction(self, labels: np.ndarray) -> np.ndarray:
        if self._kind == SPARSE:
            classes = labels[(labels >= 0) & (labels < self.shape[-1])].astype(np.int64)
            self._total += np.bincount(classes, minlength=self.shape[-1])
            self._count += len(classes)
        else:
            labels = labels.reshape(len(labels), *self.shape)
            self._total += labels.sum(axis=0, dtype=np.float64)
            self._count += len(labels)
        mean = self._total / max(self._count, 1)
        if self._kind in BINARY:
            chance = (1 - _SMOOTHING) * mean + _SMOOTHING / 2
            return np.log(chance / (1 - chance)) if self._takes_logits else chance
        if self._kind in (SPARSE, *_CATEGORICAL):
            chance = (1 - _SMOOTHING) * mean + _SMOOTHING / self.shape[-1]
            return np.log(chance) if self._takes_logits else chance
        self._lowest = np.minimum(self._lowest, labels.min(axis=0))
        self._highest = np.maximum(self._highest, labels.max(axis=0))
        # No model could match the mean of a label that has never varied, so there the baseline is one off.
        return mean if (self._lowest < self._highest).any() else mean + 1

    def _evaluate(self, labels: Tensor, prediction: Tensor, weight: Tensor = None) -> Tensor:
        shape = [tf.shape(labels)[0], *self.shape]
        loss = tf.reduce_sum(self.loss(labels, tf.broadcast_to(prediction, shape), weight))
        if self._kind in (SPARSE, *BINARY, *_CATEGORICAL):
            return tf.stack([loss, tf.zeros_like(loss)])
        # Some losses, such as Poisson and cosine similarity, fall below zero.
        perfect = tf.reduce_sum(self.loss(labels, tf.reshape(tf.cast(labels, self.dtype), shape), weight))
        return tf.stack([loss, tf.minimum(perfect, 0)])


def _outputs_of(model: keras.Model, signature: Signature, outputs: Sequence[ScoredOutput]) -> list[_Output]:
    """Empty if the loss has no baseline. A mask leaves out padding, which the labels alone do not show."""
    is_ragged = any(use.column in signature.ragged for use in signature.labels.values())
    if has_own_loss(model) or is_ragged or any(each.shape is None for each in outputs):
        return []
    return list(map(_Output, outputs))
