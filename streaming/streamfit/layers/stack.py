"""The last layer of `auto`: regressions that are fitted by Newton's method as the rows come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers.base import Start, Tensor, serializable
from streamfit.layers.output import Output
from streamfit.protocol.features import Features

LEARNERS = ((1e6, 0.0), (1e5, 2.0), (3e3, 7.0), (300.0, 20.0), (1.0, 700.0))
"""For each, the rows over which it remembers curvature, and the damping of its steps."""
Names = list[list[tuple[str, str]]]

_JUDGED_ROWS = 2500
_SHARPNESS = 0.02
"""A learner's share falls by this much, on a logarithmic scale, for each unit of recent loss."""
_REACH = {"binary": 3.0, "classes": 3.0, "regression": 1.0}
"""How far one step may move the scores, in logits or deviations. Beyond that the quadratic is no guide."""
_SOLVER_STEPS = 8
_LEAST_NOISE = 1e-4
# For each kind of term: its first weight, its own damping, and its share of a learner's.
_BIAS, _NUMBER, _EVIDENCE = (0.0, 0.1, 1.0), (0.0, 0.5, 1.0), (0.0, 4.0, 1.0)
_SLOW, _FAST, _OPINION = (0.5, 0.5, 0.4), (0.0, 0.5, 0.4), (0.0, 2.0, 0.4)


@serializable
class Stack(Output):
    """Predicts a label from `Numbers`, its `Effects`, and perhaps another model's scores, which is its opinion.

    Each of several learners fits a regression on all of those, and forgets at its own rate. Their predictions are
    mixed by their recent loss, so the fast ones take over under drift. With `evidence`, how often a row's ids have been
    seen counts too. The effects learn from the mixture's error, and the other model from its own.
    """

    def __init__(
        self,
        features: Features,
        label: str,
        start: Start = None,
        learners: Sequence[Sequence[float]] = LEARNERS,
        evidence: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(features, label, start, **keywords)
        self.arguments.update(learners=[list(each) for each in learners], evidence=evidence)
        self._memories, self._dampings = np.array(learners, np.float32).T
        self._has_evidence = evidence

    def build(self, numbers_shape: Any, effects_shape: Any, opinion_shape: Any = None) -> None:
        fields = effects_shape[1]
        kinds = [_BIAS, *[_NUMBER] * numbers_shape[1], *[_EVIDENCE] * fields * self._has_evidence]
        kinds += [*[_SLOW] * fields, *[_FAST] * fields, *[_OPINION] * (opinion_shape is not None)]
        first, own, share = np.array(kinds, np.float32).T
        first /= np.sqrt(fields)  # their effects answer the same errors
        self._damping = own + self._dampings[:, None] * share
        shape = (self.size, len(self._memories), len(kinds))

        def state(name: str, shape: Sequence[int], value: Any = 0.0) -> keras.Variable:
            return self.add_weight(shape, keras.initializers.Constant(value), trainable=False, name=name)

        self.kernel = state("kernel", shape, first)
        self.curvature = state("curvature", (*shape, len(kinds)))
        self.recent_losses = state("recent_losses", shape[1:2])
        self.rows = state("rows", ())
        self.noise = state("noise", (2,), np.ones(2))
        """A number's recent squared errors, and the weight of their rows."""

    def term_names(self, key: str, numbers: Names, fields: Names, opinion: Names) -> Names:
        """Each term's names for a migration, from those of the inputs' places. The order is that of `build`."""
        parts = [*["evidence"] * self._has_evidence, "slow", "fast"]
        of_fields = [[(source, f"{part} {value}") for source, value in each] for part in parts for each in fields]
        return [[(key, "bias")], *numbers, *of_fields, *opinion]

    def call(  # type: ignore[override]
        self, numbers: Tensor, effects: Tensor, opinion: Tensor = None, training: bool | None = None
    ) -> Tensor:
        slow, fast, precision, _ = tf.unstack(tf.transpose(effects, [2, 3, 0, 1]))
        shared = tf.tile(tf.pad(numbers, [[0, 0], [1, 0]], constant_values=1.0)[None], [self.size, 1, 1])
        terms = [shared, *[tf.math.log1p(precision) / 4] * self._has_evidence, slow, fast]
        terms += [] if opinion is None else [tf.transpose(tf.cast(opinion, tf.float32))[..., None]]
        design = tf.stop_gradient(tf.concat(terms, 2))  # values, rows, terms
        each = self._link(tf.transpose(tf.matmul(self.kernel, design, transpose_b=True), [1, 2, 0]))
        mixed = tf.reduce_sum(tf.nn.softmax(-_SHARPNESS * self.recent_losses)[:, None, None] * each, 0)
        self._keep(training, design, each, mixed, effects, opinion)
        return self._prediction(mixed)

    def learn(self, labels: Tensor, weights: Tensor) -> Tensor:
        design, each, mixed, effects, opinion = self._kept()
        is_unsettled = tf.cast(self.scaler.is_unsettled()[0], tf.float32) if self.scaler else tf.zeros([])
        targets, weights = self._targets(labels, weights)
        weights = tf.maximum(weights, 0)  # a negative curvature has no minimum
        errors = tf.stack([tf.reduce_sum(weights * (mixed - targets) ** 2), tf.reduce_sum(weights)])
        if self.task == "regression":
            weights /= tf.maximum(self.noise[0] / self.noise[1], _LEAST_NOISE)
            losses, curvatures = (each - targets) ** 2 / 2, weights
        else:
            losses = -targets * tf.math.log(each + 1e-7)
            losses -= (1 - targets) * tf.math.log(1 - each + 1e-7) if self.task == "binary" else 0
            curvatures = weights * mixed * (1 - mixed)
        self.pool(
            tf.matmul(tf.transpose(weights * (each - targets), [2, 0, 1]), design),
            tf.matmul(design * tf.transpose(curvatures)[..., None], design, transpose_a=True),
            tf.reduce_sum(weights * losses, [1, 2]),
            errors,
            is_unsettled,
        )
        slopes = weights * (mixed - targets)
        parts = tf.stack([slopes, slopes, curvatures, curvatures], 1)
        loss = _with_gradient(effects, tf.broadcast_to(parts[:, None], tf.shape(effects)))
        if opinion is not None:
            loss += _with_gradient(opinion, weights * (self._link(tf.cast(opinion, tf.float32)) - targets))
        return loss

    def fold(self, *sums: Tensor) -> None:
        gradient, curvature, losses, errors, is_unsettled = sums
        rows, curvature = errors[1], curvature[:, None]
        # The first rows met a model that knew nothing, so a row's curvature weighs as its place in the stream.
        fading = tf.math.divide_no_nan(self.rows, self.rows + rows) * tf.exp(-rows / self._memories)
        known = self.curvature * fading[:, None, None] + curvature
        step, reach = _solved(known, self._damping, gradient), _REACH[self.task]
        if self.task != "regression":  # a log loss flattens, so Newton's step is short by the share that it explains
            explained = tf.math.divide_no_nan(tf.reduce_sum(step * gradient, 2, keepdims=True), rows)
            step /= 1 - tf.clip_by_value(0.6 * explained, 0, 0.5)
        moved = tf.math.divide_no_nan(tf.reduce_sum(step * _times(curvature, step), 2), curvature[..., 0, 0])
        self.kernel.assign_sub(step * tf.math.rsqrt(tf.maximum(moved / reach**2, 1))[..., None])
        # What was measured in a number's old units would mislead for long.
        stays, kept = tf.cast(is_unsettled == 0, tf.float32), tf.exp(-rows / _JUDGED_ROWS)
        self.curvature.assign(stays * known)
        self.rows.assign(stays * (self.rows + rows))
        self.recent_losses.assign(stays * (self.recent_losses * kept + losses - tf.reduce_min(losses)))
        self.noise.assign(stays * (self.noise * kept + errors) + (1 - stays))


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return tf.reduce_sum(matrices * vectors[..., None, :], -1)


def _solved(matrices: Tensor, damping: np.ndarray, wanted: Tensor) -> Tensor:
    """Solves the damped systems by conjugate gradients. XLA's Cholesky takes far longer on a CPU, and gains nothing."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return tf.reduce_sum(left * right, -1, keepdims=True)

    diagonal = tf.reduce_sum(matrices * np.eye(damping.shape[1], dtype=np.float32), -1)
    damping = damping + 1e-5 * diagonal  # or rounding could leave a matrix with a negative direction
    scale = 1 / (diagonal + damping)
    found, rest, direction = tf.zeros_like(wanted), wanted, scale * wanted
    left = dot(rest, direction)
    for _ in range(_SOLVER_STEPS):
        image = _times(matrices, direction) + damping * direction
        length = left / (tf.abs(dot(direction, image)) + 1e-20)
        found, rest = found + length * direction, rest - length * image
        before, left = left, dot(rest, scale * rest)
        direction = scale * rest + left / (before + 1e-20) * direction
    return found


def _with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """A loss of zero that gives the tensor this gradient, whatever the loss is then multiplied by.

    So the gradients of all rows add up, on any number of workers, as Newton's step needs.
    """

    @tf.custom_gradient
    def zero(_: Tensor, given: Tensor) -> tuple[Tensor, Any]:
        return tf.zeros([]), lambda _: (given, None)

    return zero(tensor, tf.stop_gradient(tf.cast(gradient, tensor.dtype)))
