"""Calibration: the mean prediction over the mean label, for each yes-or-no output.

It is no metric of the model's, as one more would change the model's file and the keys of its saved scores.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.outputs import ScoredOutput, row_means
from streamfit.learning.scores import Totals
from streamfit.protocol.training import LabelCount

_PREDICTED, _LABELLED, _POSITIVES, _ROWS = range(4)


class Calibration:
    """Sums up chances and labels wherever the compiled loss is called, so also in a model's own step."""

    def __init__(self, model: keras.Model, outputs: Sequence[ScoredOutput], window: int) -> None:
        self._model, self.outputs = model, outputs
        self._own = {each.name: each for each in outputs if each.is_yes_or_no}
        self._sums = {
            name: keras.Variable(np.zeros(4), dtype="float32", trainable=False, name="sums") for name in self._own
        }
        self.variables = list(self._sums.values())
        self.names = [f"{name}_calibration" if len(outputs) > 1 else "calibration" for name in self._own]
        self.totals = Totals("calibration", list(self._own), 4, window)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a trace of one step."""
        if not self._own:
            yield
            return
        outputs = itertools.cycle(self.outputs)
        with keras_compat.watching_loss_calls(self._model, lambda *arguments: self.note(next(outputs), *arguments)):
            yield

    def note(self, output: ScoredOutput, labels: Tensor, predicted: Tensor, weights: Tensor) -> None:
        if self._own.get(output.name) is output:
            chances, labels = output.chances(predicted), row_means(labels)
            weights = 1.0 if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1])
            terms = (weights * chances, weights * labels, labels, tf.ones_like(labels))
            self._sums[output.name].value.assign_add(tf.stack([tf.reduce_sum(each) for each in terms]))

    def reset(self) -> None:
        for variable in self.variables:
            variable.value.assign(tf.zeros([4]))

    def of(self, sums: Sequence[Tensor]) -> dict[str, float]:
        """Takes the values of `variables`. An output whose labels were all no has no calibration."""
        pairs = zip(self.names, (np.asarray(each, np.float64) for each in sums), strict=True)
        return {name: float(each[_PREDICTED] / each[_LABELLED]) for name, each in pairs if each[_LABELLED] > 0}

    def add(self, sums: Sequence[Tensor], rows: int) -> tuple[Mapping[str, dict[str, float]], dict[str, LabelCount]]:
        """As `Scores.add`. It also counts each output's labels."""
        spans = self.totals.add(sums, rows)
        counts = {
            name: LabelCount(batch[_POSITIVES], round(batch[_ROWS]), overall[_POSITIVES] / overall[_ROWS])
            for name, batch, overall in zip(self._own, spans["scores"], spans["overall"], strict=True)
            if batch[_ROWS]
        }
        return {span: self.of(each) for span, each in spans.items()}, counts
