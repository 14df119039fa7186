"""Predicts events as they arrive, and scores those predictions when the labels are known."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.config.settings import ModelSettings
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.calibration import Calibration
from streamfit.learning.objective import is_summed
from streamfit.learning.outputs import ScoredOutput, row_means
from streamfit.learning.packing import Columns, blank_rows, column_specs, model_inputs, shaped_weights, to_columns
from streamfit.learning.scores import Scores, Totals
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schema import Signature
from streamfit.protocol.training import Predicted, StepLoss, TrainingReport

_LOSS, _ROWS = range(2)
_VALUES_AT_ONCE = 1 << 20
"""Of the inputs in one call. A layer's values for all those rows are in memory together."""
_MOST_ROWS = 4096


class Assessment:
    """Each output is scored on rows of its own, as its window closes at a time of its own."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        outputs: Sequence[ScoredOutput],
        settings: ModelSettings,
        scores: Scores,
        calibration: Calibration,
    ) -> None:
        self._model, self._signature, self._outputs = model, signature, outputs
        self._scores, self._calibration = scores, calibration
        self._batch_size = settings.batch_size
        self._specs = column_specs(signature)
        self._read = sorted(
            {use.column for use in signature.inputs.values()} | {*range(len(signature.columns), len(self._specs))}
        )
        self._shapes = {each.name: each.shape or () for each in outputs}
        self.widths = {name: math.prod(shape) for name, shape in self._shapes.items()}
        self.totals = Totals("assessed", [each.name for each in outputs], 2, settings.score_window)
        self.progress = 0

    def predict(self, rows: Rows) -> dict[str, np.ndarray]:
        """Each output's flat predictions, as the model would serve them."""
        values = sum(self._signature.columns[use.column].size for use in self._signature.inputs.values())
        most = max(min(_VALUES_AT_ONCE // values, _MOST_ROWS), self._batch_size)
        specs, pieces = [self._specs[index] for index in self._read], []
        for first in range(0, len(rows[0]), most):
            pieces.append(
                self._predict(*to_columns([rows[index][first : first + most] for index in self._read], specs))
            )
            self.progress += 1
        return {name: np.concatenate([each[name] for each in pieces]) for name in self.widths}

    def assess(self, predicted: Mapping[str, Predicted]) -> TrainingReport:
        """Adds these to the scores. The metrics' variables must not be in use."""
        arguments = {}
        for name, width in self.widths.items():
            use = self._signature.labels[name]
            labels, values, weights = predicted.get(name) or (np.empty(0), np.empty((0, width)), np.empty(0))
            arguments[name] = [
                labels.reshape(len(values), *use.shape).astype(use.dtype),
                values.reshape(len(values), *self._shapes[name]).astype(np.float32),
                weights.astype(np.float32),
            ]
        scale = self._batch_size if is_summed(self._model) else 1
        losses = [scale * each.numpy().astype(np.float64) for each in self._update(arguments)]
        rows = max(map(len, losses))
        spans = self.totals.add([np.array([each.sum(), len(each)]) for each in losses], rows)
        steps = self._steps(losses, spans["recent"], rows)
        if steps:
            keras_compat.loss_tracker(self._model).update_state(sum(each.total for each in steps) / rows, rows)
        scores = self._scores.add([each.value for each in self._model.metrics_variables], rows)
        calibrations, counts = self._calibration.add([each.value for each in self._calibration.variables], rows)
        found: dict[str, Any] = {}
        for span, sums in spans.items():
            lacking = tuple(f"{each.name}_" for each, own in zip(self._outputs, sums, strict=True) if not own[_ROWS])
            known = {name: value for name, value in scores[span].items() if not name.startswith(lacking)}
            found[span] = calibrations[span] | {name: value for name, value in known.items() if steps or name != "loss"}
        return TrainingReport(honest_losses=steps, label_counts=counts, **found)

    def _steps(self, losses: Sequence[np.ndarray], recent: Sequence[np.ndarray], rows: int) -> list[StepLoss]:
        """The loss by minibatch, each with an even share of every output's rows. One with none gives its recent loss.

        There is none until every output has been scored, as the loss would jump then.
        """
        if not all(each[_ROWS] for each in recent):
            return []
        edges = np.append(np.arange(0, rows, self._batch_size), rows)
        totals = np.zeros(len(edges) - 1)
        for output, own, sums in zip(self._outputs, losses, recent, strict=True):
            own = own if len(own) else sums[None, _LOSS] / sums[_ROWS]
            running = np.interp(edges / rows * len(own), np.arange(len(own) + 1), np.append(0, np.cumsum(own)))
            totals += output.loss_weight * np.diff(running) * rows / len(own)
        pairs = zip(totals.tolist(), np.diff(edges).tolist(), strict=True)
        return [StepLoss(total, count) if math.isfinite(total) else StepLoss(0, 0) for total, count in pairs]

    def _call(self, columns: Columns) -> Any:
        return keras_compat.predict(self._model, model_inputs(self._model, self._signature, columns), training=False)

    @cached_property
    def _predict(self) -> Any:
        def predict(*read: Tensor) -> dict[str, Tensor]:
            given = dict(zip(self._read, read, strict=True))
            leaves = keras.tree.flatten(self._call([given.get(index) for index in range(len(self._specs))]))
            outputs = {name: leaves[self._signature.outputs.index(name)] for name in self.widths}
            return {
                name: tf.reshape(tf.cast(each, tf.float32), [-1, self.widths[name]]) for name, each in outputs.items()
            }

        return tf.function(predict, autograph=False).get_concrete_function(*(self._specs[each] for each in self._read))

    @cached_property
    def _update(self) -> Any:
        """A graph that leaves one batch's sums in the metrics' variables, and gives each loss by row."""
        model, signature = self._model, self._signature
        structure = self._predict_structure()

        def update(given: Mapping[str, Sequence[Tensor]]) -> list[Tensor]:
            for metric in model.metrics:
                metric.reset_state()
            self._calibration.reset()
            leaves = zip(signature.outputs, keras.tree.flatten(structure), strict=True)
            outputs = [given[name][1] if name in given else _no_rows(spec) for name, spec in leaves]
            labels = keras.tree.map_structure(lambda name: name and given[name][0], signature.layout.names)
            weights = shaped_weights(signature, {name: each[2] for name, each in given.items()}, tf.zeros([0]))
            if metrics := keras_compat.compiled_metrics(model):
                metrics.update_state(labels, keras.tree.pack_sequence_as(structure, outputs), weights)
            losses = []
            for output, tracker in zip(self._outputs, keras_compat.output_loss_trackers(model), strict=True):
                label, predicted, weight = given[output.name]
                self._calibration.note(output, label, predicted, weight)
                losses.append(weight * _by_row(output.loss, label, predicted))
                if tracker:
                    tracker.update_state(losses[-1])
            return losses

        def specs(name: str) -> list[tf.TensorSpec]:
            use = signature.labels[name]
            return [
                tf.TensorSpec([None, *use.shape], use.dtype),
                tf.TensorSpec([None, *self._shapes[name]]),
                tf.TensorSpec([None]),
            ]

        return tf.function(update, input_signature=[{name: specs(name) for name in self.widths}], autograph=False)

    def _predict_structure(self) -> Any:
        """The outputs, nested as the model gives them. Only their types and shapes are of use."""
        if keras_compat.input_structure(self._model) is not None:
            outputs = keras_compat.output_structure(self._model)
            return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs
        traced = tf.function(lambda: self._call(blank_rows(self._signature, 2)), autograph=False)
        return traced.get_concrete_function().structured_outputs


def _no_rows(like: Any) -> Tensor:
    return tf.zeros([0, *(size or 0 for size in like.shape[1:])], like.dtype)


def _by_row(loss: keras.losses.Loss, labels: Tensor, predicted: Tensor) -> Tensor:
    """A loss that gives one value for all rows gives it to each."""
    found = row_means(loss.call(tf.cast(labels, loss.dtype), tf.cast(predicted, loss.dtype)))
    return tf.broadcast_to(found, tf.shape(labels)[:1])
