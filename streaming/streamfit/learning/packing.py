"""Turns a minibatch's columns into the inputs, labels and sample weights that a model takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.masking import pad_steps, with_mask
from streamfit.protocol.arrays import Rows, Texts
from streamfit.protocol.schema import Packing, Signature, TensorBinding

Columns = Sequence[Tensor]
"""A tensor for each of a signature's columns, and then the rows' lengths in each ragged one."""


def pack_inputs(model: keras.Model, packing: Packing, tensors: dict[str, Tensor]) -> Any:
    if packing == "declared":
        return keras.tree.pack_sequence_as(keras_compat.input_structure(model), list(tensors.values()))
    return tensors if packing == "dict" else next(iter(tensors.values()))


def column_specs(signature: Signature) -> list[tf.TensorSpec]:
    """The types of `Columns`."""
    values = [
        tf.TensorSpec((None, None, *each.shape[1:]) if each.ragged else (None, *each.shape), each.dtype)
        for each in signature.columns
    ]
    return [*values, *(tf.TensorSpec([None], tf.int32) for _ in signature.ragged)]


def to_columns(rows: Rows, specs: Sequence[tf.TensorSpec]) -> list[Tensor]:
    texts = iter(_strings([each for each in rows if isinstance(each, Texts)]))
    return [
        next(texts) if isinstance(values, Texts) else _converted(values, spec.dtype)
        for values, spec in zip(rows, specs, strict=True)
    ]


def _converted(values: np.ndarray, dtype: tf.DType) -> Tensor:
    tensor = tf.convert_to_tensor(values, tf.string if dtype == tf.string else None)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _strings(columns: Sequence[Texts]) -> list[Tensor]:
    """All go through one call, as a call for each would cost more than its strings."""
    if not columns:
        return []
    columns = [each.trimmed() for each in columns]
    offsets = np.cumsum([0, *(len(each.data) for each in columns[:-1])])
    starts = np.concatenate([each.starts.ravel() + offset for each, offset in zip(columns, offsets, strict=True)])
    lengths = np.concatenate([each.lengths.ravel() for each in columns], dtype=np.int64)
    cut = _cutting_graph(tuple(each.starts.shape[1:] for each in columns))
    return cut(*map(tf.convert_to_tensor, (b"".join(each.data for each in columns), starts, lengths)))


@cache
def _cutting_graph(shapes: tuple[tuple[int, ...], ...]) -> Any:
    def cut(data: Tensor, starts: Tensor, lengths: Tensor) -> list[Tensor]:
        widths = [math.prod(shape) for shape in shapes]
        sizes = tf.size(starts) // sum(widths) * tf.constant(widths)
        pieces = zip(tf.split(starts, sizes), tf.split(lengths, sizes), shapes, strict=True)
        return [tf.reshape(tf.strings.substr(data, *places), [-1, *shape]) for *places, shape in pieces]

    numbers = tf.TensorSpec([None], tf.int64)
    return tf.function(cut, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string), numbers, numbers)


def blank_rows(signature: Signature, count: int) -> Columns:
    return [tf.zeros([count, *(size or 0 for size in spec.shape[1:])], spec.dtype) for spec in column_specs(signature)]


def padded_length(signature: Signature, use: TensorBinding, longest: Tensor) -> Tensor | int:
    """The steps that a ragged tensor is padded to, given its longest row's."""
    if use.own_length:
        return tf.maximum(longest, 1)
    if signature.padding == "fixed":
        return max(signature.columns[use.column].shape[0], signature.min_length)
    return tf.maximum(longest, signature.min_length)


def model_data(model: keras.Model, signature: Signature, columns: Columns) -> tuple[Any, Any, Any]:
    """The inputs, labels and sample weights that the columns hold."""
    return model_inputs(model, signature, columns), *label_data(signature, columns)


def model_inputs(model: keras.Model, signature: Signature, columns: Columns) -> Any:
    """The inputs alone. It reads no other column."""

    def model_input(use: TensorBinding) -> Tensor:
        tensor = _bound(signature, columns, use)
        if use.column in signature.ragged and signature.padding == "masked":
            return with_mask(tensor, tf.maximum(_lengths(signature, columns, use), signature.min_length))
        return tensor

    inputs = {name: model_input(use) for name, use in signature.inputs.items()}
    return pack_inputs(model, signature.packing, inputs)


def label_data(signature: Signature, columns: Columns) -> tuple[Any, Any]:
    """The labels and sample weights alone. It reads no other column."""

    def label(use: TensorBinding) -> Tensor:
        tensor, is_per_step = _bound(signature, columns, use), use.column in signature.ragged and not use.own_length
        return with_mask(tensor, _lengths(signature, columns, use)) if is_per_step else tensor

    labels = _pack_labels(signature, {name: label(use) for name, use in signature.labels.items()})
    return labels, sample_weights(signature, columns, {})


def sample_weights(signature: Signature, columns: Columns, factors: Mapping[str, Tensor]) -> Any:
    """`factors` has a further one for each row, for any of the outputs that have weights of their own."""
    common = signature.weight and _bound(signature, columns, signature.weight)
    if not signature.output_weights:
        return None if common is None else shaped_weights(signature, {}, common)
    own = {
        name: columns[use.column] * factors.get(name, 1.0) * (1.0 if common is None else common)
        for name, use in signature.output_weights.items()
    }
    return shaped_weights(signature, own, next(iter(own.values())))


def _bound(signature: Signature, columns: Columns, use: TensorBinding) -> Tensor:
    column = columns[use.column]
    if use.column in signature.ragged:
        column = pad_steps(column, padded_length(signature, use, tf.reduce_max(_lengths(signature, columns, use))))
        if tuple(column.shape[2:]) != use.shape[1:]:
            column = tf.reshape(column, [-1, tf.shape(column)[1], *use.shape[1:]])
    elif tuple(column.shape[1:]) != use.shape:
        column = tf.reshape(column, [-1, *use.shape])
    return column if column.dtype.name == use.dtype else tf.cast(column, use.dtype)


def _lengths(signature: Signature, columns: Columns, use: TensorBinding) -> Tensor:
    return columns[len(signature.columns) + signature.ragged.index(use.column)]


def _pack_labels(signature: Signature, tensors: Mapping[str, Tensor]) -> Any:
    return keras.tree.map_structure(tensors.get, signature.layout.names)


def shaped_weights(signature: Signature, own: Mapping[str, Tensor], common: Tensor) -> Any:
    """Shapes each output's own weights, or else the common ones, for its loss.

    Keras would broadcast them along the wrong axis of a loss by step.
    """
    names = keras.tree.flatten(signature.layout.names)
    ranks = signature.layout.loss_ranks or (1,) * len(names)
    if not own and len(set(ranks)) < 2:
        return tf.reshape(common, [-1, *[1] * (max(ranks, default=1) - 1)])
    shaped = [
        tf.reshape(own.get(name, common), [-1, *[1] * (rank - 1)]) for name, rank in zip(names, ranks, strict=True)
    ]
    return keras.tree.pack_sequence_as(signature.layout.names, shaped)
