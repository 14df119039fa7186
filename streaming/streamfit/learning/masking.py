"""Pads lists, and keeps the padding out of a model's results and its loss."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import keras
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.keras_compat import mask_of, set_mask

_ELEMENTWISE = (
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    keras.layers.Hashing,
    keras.layers.Discretization,
)


def pad_steps(tensor: Tensor, length: Tensor | int) -> Tensor:
    """Cuts or pads the second axis to that length. Padding is zeros or empty strings, and comes last."""
    kept = tensor[:, :length]
    amounts = [[0, 0], [0, length - tf.shape(kept)[1]], *[[0, 0]] * (tensor.shape.rank - 2)]
    padded = tf.pad(kept, amounts, constant_values=tf.zeros([], tensor.dtype))
    return tf.ensure_shape(padded, [None, length if isinstance(length, int) else None, *tensor.shape[2:]])


def with_mask(tensor: Tensor, lengths: Tensor) -> Tensor:
    """Gives the tensor a Keras mask that covers each row's first steps."""
    set_mask(tensor, tf.sequence_mask(lengths, tf.shape(tensor)[1]))
    return tensor


def carry_masks(model: keras.Model) -> None:
    """Makes Keras's layers heed an input's mask or pass it on, where they would drop it or put their own instead."""
    for layer in keras_compat.all_layers(model):
        if "compute_mask" in vars(layer):
            continue
        if type(layer) in _ELEMENTWISE and layer.output_mode == "int":
            layer.supports_masking = True
        elif type(layer) in (*_ELEMENTWISE, keras.layers.CategoryEncoding) and layer.output_mode == "multi_hot":
            layer.supports_masking = True
            vars(layer).update(call=partial(_multi_hot, layer), compute_mask=lambda inputs, mask=None: None)
        elif type(layer) in (keras.layers.Embedding, keras.layers.Masking):
            layer.supports_masking = True
            vars(layer)["compute_mask"] = partial(_combined_mask, layer)
            if type(layer) is keras.layers.Masking:
                vars(layer)["call"] = partial(_without_mask, layer)


def average_empty_lists(model: keras.Model) -> None:
    """Makes the masked average of no steps zero. Keras's is NaN, which would drop the whole minibatch."""
    for layer in keras_compat.all_layers(model):
        if type(layer) is keras.layers.GlobalAveragePooling1D:
            vars(layer)["call"] = partial(_average, layer)


def mask_losses(model: keras.Model) -> None:
    """Makes any step that calls `compute_loss` pass over the padded steps of its labels."""
    compute_loss = model.compute_loss

    @wraps(compute_loss)
    def masked(x: Any = None, y: Any = None, y_pred: Any = None, *rest: Any, **options: Any) -> Any:
        mask_outputs(y, y_pred)
        return compute_loss(x, y, y_pred, *rest, **options)

    vars(model)["compute_loss"] = masked


def mask_outputs(labels: Any, outputs: Any) -> None:
    """Adds each label's mask to its output's, which is the one that Keras's losses and metrics read."""
    flat_labels, flat_outputs = keras.tree.flatten(labels), keras.tree.flatten(outputs)
    if len(flat_labels) == len(flat_outputs):
        for label, output in zip(flat_labels, flat_outputs, strict=True):
            if mask_of(label) is not None and output.shape.rank == 3:
                set_mask(output, _both(mask_of(label), mask_of(output)))


def _both(first: Tensor, second: Tensor) -> Tensor:
    if first is None or second is None:
        return second if first is None else first
    return first & second if first.shape.rank == second.shape.rank else second


def _combined_mask(layer: keras.Layer, inputs: Tensor, mask: Tensor = None) -> Tensor:
    own = type(layer).compute_mask(layer, inputs, mask)
    return own if isinstance(inputs, keras.KerasTensor) else _both(mask, own)


def _without_mask(layer: keras.Layer, inputs: Tensor) -> Tensor:
    """Keras asks `compute_mask` only about an output that has no mask yet."""
    return tf.identity(type(layer).call(layer, inputs))


def _multi_hot(layer: keras.Layer, inputs: Tensor, *rest: Any, **options: Any) -> Any:
    """Padding would switch on a place of its own, so it repeats the row's first value instead."""
    if (mask := mask_of(inputs)) is not None and inputs.shape.rank == mask.shape.rank == 2:
        inputs = tf.where(mask, inputs, inputs[:, :1])
    return type(layer).call(layer, inputs, *rest, **options)


def _average(layer: keras.Layer, inputs: Tensor, mask: Tensor = None) -> Tensor:
    if mask is not None:
        mask = tf.cast(mask, tf.bool)
        is_empty = ~tf.reduce_any(mask, axis=1, keepdims=True)
        inputs, mask = tf.where(is_empty[:, :, None], tf.zeros([], inputs.dtype), inputs), mask | is_empty
    return type(layer).call(layer, inputs, mask)
