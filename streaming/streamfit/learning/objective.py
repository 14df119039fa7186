"""One node's share of a minibatch's loss, such that the nodes' gradients add up to Keras's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from streamfit.layers.model import OnlineModel
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.masking import mask_outputs
from streamfit.protocol.errors import ConfigError

_KINDS = {None: "sum", "none": "sum", "sum": "sum", "mean_with_sample_weight": "weighted"}


class Share(NamedTuple):
    """What a node holds of a minibatch."""

    fraction: Tensor
    leads: Tensor
    """1 on the node that has the first row. It alone adds the weight penalties."""


class Loss(NamedTuple):
    """What a node differentiates."""

    objective: Tensor
    mass: Tensor | None
    """If not None, the sum of this over the nodes must divide the summed gradients."""


def forward(
    model: keras.Model,
    x: Any,
    y: Any,
    weight: Any,
    rows: Tensor,
    share: Share | None,
    reweigh: Callable[[Any], Any] | None = None,
) -> Loss:
    """Scores the rows and updates the metrics, as `train_step` does. `reweigh` turns predictions into the weights."""
    predicted = keras_compat.predict(model, x, training=True)
    weight = reweigh(predicted) if reweigh else weight
    mask_outputs(y, predicted)

    def total() -> Tensor:
        with keras_compat.counting_rows(model, rows):
            return keras_compat.training_loss(model, x, y, predicted, weight)

    kind = None if share is None else reduction(model)
    mass = _mass(kind, _scored_outputs(model, predicted), weight) if kind else None
    if share is None:
        reported = total()
        loss = Loss(tf.reduce_sum(reported), None)
    elif kind == "sum":
        with _weight_penalties(model, share.leads):
            objective = tf.reduce_sum(total())
        with _weight_penalties(model, None):  # Keras averages activity penalties over the rows
            objective += sum(_times(share.fraction - 1, tf.reduce_sum(each)) for each in model.losses)
        loss, reported = Loss(objective, None), _times(1 / share.fraction, objective)
    elif mass is not None:
        reported = total()
        _refuse_activity_penalties(model)
        mass *= share.fraction / tf.cast(rows, tf.float32)
        loss = Loss(_times(mass, reported), mass)
    else:
        with _weight_penalties(model, share.leads / share.fraction):
            reported = total()
        loss = Loss(_times(share.fraction, reported), None)
    keras_compat.loss_tracker(model).update_state(reported, sample_weight=rows)
    model.compute_metrics(x, y, predicted, sample_weight=weight)
    return loss


def has_own_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def has_own_loss(model: keras.Model) -> bool:
    """Whether its loss may be other than the compiled one."""
    return type(model).compute_loss not in (keras.Model.compute_loss, OnlineModel.compute_loss)


def is_summed(model: keras.Model) -> bool:
    """Whether the loss grows with the rows of a minibatch."""
    return _reductions(model) == {"sum"}


def objective_name(model: keras.Model, batch_size: int) -> str:
    """Is the same for two models whose losses measure the same, as far as their names and weights tell."""
    terms = [
        (getattr(getattr(each.loss, "fn", None), "__name__", type(each.loss).__name__), each.loss_weights or 1.0)
        for each in keras_compat.loss_terms(model)
    ]
    own = type(model).__name__ if has_own_loss(model) or has_own_step(model) else None
    return repr((sorted(terms), own, is_summed(model) and batch_size))


def _reductions(model: keras.Model) -> set[str]:
    return {_KINDS.get(each.loss.reduction, "mean") for each in keras_compat.loss_terms(model)}


def reduction(model: keras.Model) -> str:
    """Returns "mean", "sum" or "weighted". A loss that the model computes itself counts as a mean."""
    kinds = _reductions(model)
    if len(kinds) > 1:
        raise ConfigError(
            "The model's losses have different reductions, so several workers cannot combine their "
            "gradients. Give them one reduction, or set workers = 1 or sync_every > 1."
        )
    return kinds.pop() if kinds else "mean"


def _refuse_activity_penalties(model: keras.Model) -> None:
    with _weight_penalties(model, None):
        if model.losses:
            raise ConfigError(
                "The loss is averaged by a mask or by sample weights, and the model's added losses by rows, so "
                "several workers cannot combine their gradients. Set workers = 1 or sync_every > 1."
            )


def _scored_outputs(model: keras.Model, predicted: Any) -> list[Tensor]:
    paths = [each.path for each in keras_compat.loss_terms(model)]
    leaves = keras.tree.flatten_with_path(predicted)
    scored = [output for path, output in leaves if any(tuple(path[: len(each)]) == each for each in paths)]
    return scored or [leaves[0][1]]


def _mass(kind: str, outputs: list[Tensor], weight: Any) -> Tensor | None:
    """The mean's divisor, where it is not the number of rows. One must do for all outputs, so a mask must too."""
    masks = [keras_compat.mask_of(output) for output in outputs]
    mask = None if any(each is None for each in masks) else masks[0]
    weight = tf.reshape(keras.tree.flatten(weight)[0], [-1]) if kind == "weighted" and weight is not None else None
    if mask is None:
        return None if weight is None else tf.reduce_sum(weight)
    counts = tf.reduce_sum(tf.reshape(tf.cast(mask, tf.float32), [tf.shape(mask)[0], -1]), axis=1)
    return tf.reduce_sum(counts if weight is None else counts * weight)


def _times(factor: Tensor, value: Tensor) -> Tensor:
    return tf.cast(factor, value.dtype) * value


def _weight_penalties(model: keras.Model, factor: Tensor | None) -> AbstractContextManager[None]:
    """Scales the weight penalties, or drops them for None.

    Split among nodes, an embedding's penalty would reach Adam as several slices, each squared apart.
    """
    return keras_compat.changing_weight_penalties(
        model, lambda penalties: [] if factor is None else [_times(factor, each) for each in penalties]
    )
