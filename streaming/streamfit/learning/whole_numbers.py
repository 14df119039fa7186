"""Tells from a traced graph whether a model wants an input's whole numbers as floats or as integers."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor

_MOVING = {"Identity", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "ConcatV2", "Pack"}
_KEEPING_PRECISION = {"Mul", "RealDiv", "Neg", "Maximum", "Minimum", "Log", "Log1p", "Sqrt"}
_LARGEST_OFFSET = 2**16


def only_becomes_float(tensor: Tensor, dtype: tf.DType) -> bool:
    """Whether the model uses the tensor, and would get the same from its values rounded to that float type."""
    return _endings(tensor, dtype) == {True}


def only_becomes_integer(tensor: Tensor) -> bool:
    """Whether the model uses a tensor of floats, and first casts it to integers wherever it does."""
    users = [op for op in tensor.consumers() if op.type != "Shape"]
    return bool(users) and all(
        only_becomes_integer(op.outputs[0])
        if op.type in _MOVING
        else op.type == "Cast" and op.outputs[0].dtype.is_integer
        for op in users
    )


def _endings(tensor: Tensor, dtype: tf.DType) -> set[bool]:
    """For each use of the values, whether it rounds them to `dtype` before anything that needs all their digits."""
    endings: set[bool] = set()
    for op in tensor.consumers():
        is_cast = op.type == "Cast" and op.outputs[0].dtype.is_floating
        if is_cast and op.outputs[0].dtype.size <= dtype.size:
            endings.add(True)
        elif op.type in _MOVING or (dtype.size > 2 and (is_cast or _keeps_precision(op))):  # 16 bits would overflow
            endings |= _endings(op.outputs[0], dtype)
        elif op.type != "Shape":
            endings.add(False)
    return endings


def _keeps_precision(op: tf.Operation) -> bool:
    """Whether rounding the operands is harmless. The difference of two large numbers lies in the digits it drops."""
    if op.type not in ("AddV2", "Sub"):
        return op.type in _KEEPING_PRECISION
    constants = [value for value in map(tf.get_static_value, op.inputs) if value is not None]
    return any((np.abs(value) <= _LARGEST_OFFSET).all() for value in constants)
