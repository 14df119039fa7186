"""Reads `tf.train.Example` records inside a SavedModel, as the columns that a step is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from streamfit.learning import Tensor
from streamfit.protocol.features import Features
from streamfit.protocol.schema import Fields, Signature, from_fields
from streamfit.serving.raw_values import converted, stand_in
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, sources

_LISTS = {"bytes_list": tf.string, "int64_list": tf.int64, "float_list": tf.float32}


def source_types(fields: Fields, features: Features | None) -> dict[str, str]:
    """The type that the source gave each field's values."""
    types = {each.name: each.dtype for each in from_fields(fields)}
    for name, feature in (features or {}).items():
        # The floats of an Example have too few digits for an id.
        types[name] = "int64" if feature.kind == "number_or_id" else feature.dtype or ""
    return types


class ExampleParser:
    """Takes each field in the list that suits the source's type. An absent one gets its `fill`, or is an error."""

    def __init__(self, signature: Signature, types: Mapping[str, str]) -> None:
        self._signature = signature
        self._read = sorted({use.column for use in signature.inputs.values()})
        columns = [signature.columns[index] for index in self._read]
        self._types = {
            name: types.get(find_column(name, types) or "", "") for each in columns for name in sources(each)
        }
        self.lists = {name: _list_for(each, self._types[name]) for each in columns for name in sources(each)}

    def parse(self, examples: Tensor) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Returns `Columns`, with None for a label, and each ragged column's lengths by its index."""
        fields = tf.io.parse_example(
            examples,
            {name: tf.io.RaggedFeature(_LISTS[each], row_splits_dtype=tf.int64) for name, each in self.lists.items()},
        )
        columns, lengths = [None] * len(self._signature.columns), {}
        for index in self._read:
            column = self._signature.columns[index]
            if column.parts:
                parts = (replace(column, name=name, shape=(1,), parts=()) for name in column.parts)
                columns[index] = tf.concat([_fixed(self._values(fields, each), each) for each in parts], 1)
            elif column.ragged:
                columns[index], lengths[index] = _padded(self._values(fields, column), column)
            else:
                columns[index] = _fixed(self._values(fields, column), column)
        return [*columns, *map(lengths.get, self._signature.ragged)], lengths

    def _values(self, fields: Mapping[str, tf.RaggedTensor], column: Column) -> tf.RaggedTensor:
        given = fields[column.name]
        values = given.values
        if self._types[column.name] == "bool" and column.dtype == "string":
            values = tf.cast(values, tf.bool)
        if column.classes and values.dtype != tf.string:
            values = tf.strings.as_string(values)
        return given.with_values(converted(values, column, column.dtype))


def _list_for(column: Column, source_type: str) -> str:
    is_named = column.dtype == "string" or bool(column.classes)
    if source_type == "bool" or "int" in source_type:
        return "bytes_list" if source_type == "bool" and column.classes else "int64_list"
    if "float" in source_type and (is_named or column.form):
        return "int64_list"  # the floats of an Example have too few digits for an id or a time
    if is_named or column.form:
        return "bytes_list"
    return "float_list" if "float" in column.dtype or "float" in source_type else "int64_list"


def _fixed(values: tf.RaggedTensor, column: Column) -> Tensor:
    fill, counts = stand_in(column), values.row_lengths()
    wanted = f"{column.size} value{'s' * (column.size > 1)}" + ("" if fill is None else ", or none")
    fits = (counts == column.size) | ((counts == 0) & (fill is not None))
    tf.debugging.Assert(tf.reduce_all(fits), [f"Each example must give the field {column.name} {wanted}."])
    dense = values.to_tensor(shape=[None, column.size])
    if fill is not None:
        dense = tf.where(counts[:, None] > 0, dense, tf.constant(fill, dense.dtype))
    return tf.reshape(dense, [-1, *column.shape])


def _padded(values: tf.RaggedTensor, column: Column) -> tuple[Tensor, Tensor]:
    """An Example cannot tell an absent list from an empty one, so both get the `fill`."""
    if (fill := stand_in(column)) is not None:
        filler = tf.constant(fill if fill.ndim else fill.repeat(column.step_size), values.dtype)
        counts = tf.cast(values.row_lengths() == 0, tf.int64)
        fills = tf.RaggedTensor.from_row_lengths(tf.tile(filler, [tf.reduce_sum(counts)]), counts * filler.shape[0])
        values = tf.concat([values, fills], 1)
    if column.truncate:
        values = values[:, -column.size :] if column.truncate == "start" else values[:, : column.size]
    counts = values.row_lengths()
    fits = (counts <= column.size) & (counts % column.step_size == 0)
    message = f"The field {column.name} takes up to {column.shape[0]} steps of {column.step_size}."
    tf.debugging.Assert(tf.reduce_all(fits), [message])
    dense = values.to_tensor()
    shape = [tf.shape(dense)[0], tf.shape(dense)[1] // column.step_size, *column.shape[1:]]
    return tf.reshape(dense, shape), tf.cast(counts // column.step_size, tf.int32)
