"""Which of a model's outputs have a loss, and which labels each loss accepts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import losses

from streamfit.learning import Tensor, keras_compat

Interval = tuple[float, float | None]
_INTERVALS: dict[Callable[..., Any], Interval] = {
    losses.binary_crossentropy: (0, 1),
    losses.binary_focal_crossentropy: (0, 1),
    losses.categorical_crossentropy: (0, None),  # counts make it a multinomial's likelihood
    losses.categorical_focal_crossentropy: (0, None),
    losses.categorical_hinge: (-1, 1),
    losses.kl_divergence: (0, 1),
    losses.dice: (0, 1),
    losses.tversky: (0, 1),
    losses.hinge: (-1, 1),
    losses.squared_hinge: (-1, 1),
    losses.poisson: (0, None),
    losses.mean_squared_logarithmic_error: (0, None),
}
_SPARSE = (losses.sparse_categorical_crossentropy, losses.categorical_generalized_cross_entropy)
_ONE_HOT = (losses.categorical_crossentropy, losses.categorical_focal_crossentropy)
_NOT_BY_STEP = (losses.dice, losses.tversky, losses.ctc, losses.circle)


@dataclass(frozen=True)
class OutputLoss:
    """One compiled loss, as it bears on one output's label."""

    function: Callable[..., Any] | None
    """The function of Keras's that it computes. None for any other loss, which may give labels any meaning."""
    ignore_class: int | None = None
    adapts: bool = False
    """It was spelled "crossentropy", which is sparse or not as the label's shape suggests."""
    is_keras_own: bool = False

    @property
    def interval(self) -> Interval | None:
        return _INTERVALS.get(self.function) if self.function else None

    @property
    def is_sparse(self) -> bool:
        return self.function in _SPARSE

    @property
    def is_one_hot(self) -> bool:
        return self.function in _ONE_HOT

    @property
    def is_ctc(self) -> bool:
        return self.function is losses.ctc

    @property
    def reduces_last_axis(self) -> bool:
        return self.is_keras_own and self.function not in _NOT_BY_STEP


def output_losses(model: keras.Model, outputs: Any) -> list[list[OutputLoss]]:
    """The losses of each flattened output. Keras itself does the matching, on a copy of the compiled loss."""
    leaves = keras.tree.flatten_with_path(outputs)
    terms = keras_compat.loss_terms(model, outputs)
    return [
        [
            _describe(each.loss, output) if len(each.path) == len(path) else OutputLoss(None)
            for each in terms
            if tuple(path[: len(each.path)]) == each.path
        ]
        for path, output in leaves
    ]


def _describe(loss: keras.Loss, output: Tensor) -> OutputLoss:
    function, options = None, {}
    if keras_compat.wraps_function(loss):
        function, options = loss.fn, keras_compat.loss_options(loss)
        while isinstance(function, partial):
            options = function.keywords | options
            function = function.func
    if isinstance(function, keras.Loss):
        return _describe(function, output)
    if function is not None and getattr(losses, getattr(function, "__name__", ""), None) is function:
        adapts = loss.name.lower() in ("crossentropy", "ce")
        return OutputLoss(function, options.get("ignore_class"), adapts, is_keras_own=True)
    return OutputLoss(losses.binary_crossentropy if _is_binary_crossentropy(loss, output) else None)


def _is_binary_crossentropy(loss: keras.Loss, output: Tensor) -> bool:
    """Whether a user's loss gives a multiple of it, also for the labels that it has no meaning for."""
    shape = [size or 2 for size in output.shape]
    pairs = [(tf.fill(shape, y), tf.fill(shape, guess)) for y in (0.0, 1.0, 7.0, -1.0) for guess in (0.3, 0.8)]
    try:
        with keras.StatelessScope():
            found = np.array([np.mean(loss.call(*pair)) for pair in pairs], float)
    except Exception:
        return False
    for from_logits in (False, True):
        ratios = found / [np.mean(losses.binary_crossentropy(*pair, from_logits=from_logits)) for pair in pairs]
        if ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-3, atol=0):
            return True
    return False
