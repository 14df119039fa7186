"""Tells whether a part of a graph treats each row alone, so that it may run on many minibatches at once."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from streamfit.learning import Tensor

_BY_THE_ROW = re.compile(
    r"Identity|Cast|Reshape|ExpandDims|Squeeze|ConcatV2|Pack|Unpack|SplitV?|StridedSlice|Bucketize|ClipByValue|SelectV2"
    r"|AddV2|Sub|Mul|RealDiv|Floor(Div|Mod)?|Ceil|Round|Abs|Neg|Log(1p)?|Sqrt|Square|Maximum|Minimum|(Not)?Equal"
    r"|(Less|Greater)(Equal)?|AsString|Substr|(Static)?Regex\w+|String(Join|Lower|Upper|Strip|Length|To\w+)"
)
"""Any other operation might mix the rows of two minibatches."""


def mixing_operation(inputs: Sequence[Tensor], known: set[tf.Operation]) -> tf.Operation | None:
    """Follows the inputs back to the operations in `known`, and adds those on the way, up to one that may mix rows."""
    pending = [each.op for each in inputs]
    while pending:
        if (operation := pending.pop()) in known or operation.type == "Const":
            continue
        if not _BY_THE_ROW.fullmatch(operation.type) or _is_along_rows(operation):
            return operation
        known.add(operation)
        # The shape that a reshape asks for may count the rows, which changes none of them.
        pending += (each.op for each in operation.inputs[: 1 if operation.type == "Reshape" else None])
    return None


def _is_along_rows(operation: tf.Operation) -> bool:
    """Whether it joins, splits or slices along the first axis."""
    inputs = operation.inputs
    match operation.type:
        case "ConcatV2" | "SplitV" | "Split":
            axis = tf.get_static_value(inputs[0 if operation.type == "Split" else -1])
            return axis in (None, 0, -(operation.outputs[0].shape.rank or 0))
        case "Pack" | "Unpack":
            whole = operation.outputs[0] if operation.type == "Pack" else inputs[0]
            return operation.get_attr("axis") in (0, -(whole.shape.rank or 0))
        case "StridedSlice":
            if operation.get_attr("ellipsis_mask") & 1:
                return inputs[1].shape[0] - operation.get_attr("new_axis_mask").bit_count() > (
                    inputs[0].shape.rank or 0
                )
            strides = tf.get_static_value(inputs[3])
            return (
                not operation.get_attr("begin_mask") & operation.get_attr("end_mask") & 1
                or strides is None
                or strides[0] != 1
            )
    return False
