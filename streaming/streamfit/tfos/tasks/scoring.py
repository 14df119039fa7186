"""Scores a partition's Rows for `TFModel`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import types

from streamfit.protocol.errors import ConfigError, InputError
from streamfit.serving.predict.loading import load_signature
from streamfit.serving.predict.supply import Supply


def yield_batch(iterable: Iterable[Any], batch_size: int, num_tensors: int = 1) -> Iterator[list[list[Any]]]:
    """For each batch of rows, a list of values for each column."""
    rows = (row for row in iterable if row is not None)
    while batch := list(itertools.islice(rows, batch_size)):
        columns = ([row[index] for row in batch] for index in range(num_tensors))
        yield [[bytes(each) if isinstance(each, bytearray) else each for each in column] for column in columns]


@dataclass(frozen=True)
class RowScorer:
    """Feeds mapped columns to a signature. Unlike `predict`, it keeps nested outputs and raises on a bad row."""

    supply: Supply
    tags: str | None
    signature: str | None
    inputs: list[str]
    outputs: dict[str, str]
    """From tensors to columns. With none, every output keeps its name."""

    def describe(self) -> list[types.StructField]:
        """The result's columns."""
        function, _, outputs = self._bound()
        specs = function.structured_outputs
        return [types.StructField(column, _spark_type(specs[tensor])) for tensor, column in outputs.items()]

    def score(self, rows: Iterable[Any], batch_size: int) -> Iterator[tuple[Any, ...]]:
        function, inputs, outputs = self._bound()
        for columns in yield_batch(rows, batch_size, len(inputs)):
            pairs = zip(inputs.items(), columns, strict=True)
            results = function(**{name: _tensor(name, spec, values) for (name, spec), values in pairs})
            lists = [_as_list(results[tensor]) for tensor in outputs]
            if any(len(each) != len(columns[0]) for each in lists):
                raise InputError("The model must give one value of each output for each row.")
            yield from zip(*lists, strict=True)

    def _bound(self) -> tuple[Any, dict[str, Any], dict[str, str]]:
        function = load_signature(self.supply.value, self.signature or "serving_default", self.tags)
        specs, results = function.structured_input_signature[1], function.structured_outputs
        inputs = {name: specs[name] for name in _matched("input", self.inputs, list(specs))}
        if unfed := sorted(set(specs) - set(inputs)):
            raise ConfigError(f"no column is mapped to its input {unfed[0]!r}.")
        outputs = self.outputs or {name: name for name in sorted(results)}
        tensors = _matched("output", list(outputs), list(results))
        return function, inputs, dict(zip(tensors, outputs.values(), strict=True))


def _matched(side: str, wanted: Sequence[str], offered: Sequence[str]) -> Sequence[str]:
    """The tensors that `wanted` names. A lone one answers to any name, as Keras 2 and 3 name them differently."""
    if len(wanted) == len(offered) == 1:
        return offered
    if unknown := [name for name in wanted if name not in offered]:
        raise ConfigError(f"it has no {side} {unknown[0]!r}, only {', '.join(offered)}.")
    return wanted


def _tensor(name: str, spec: Any, values: list[Any]) -> Any:
    """A flat array is folded into the input's shape."""
    import tensorflow as tf

    array = np.array([each.toArray() if hasattr(each, "toArray") else each for each in values], object)
    if any(each is None for each in array.flat):
        raise InputError(f"The column for input {name!r} holds a null.")
    shape: list[Any] = list(spec.shape[1:]) if spec.shape.rank else [None]
    if None not in shape:
        if array.size != len(values) * math.prod(shape):
            raise InputError(f"Input {name!r} has the shape {shape}, and its column has {list(array.shape[1:])}.")
        array = array.reshape(len(values), *shape)
    return tf.constant(array.astype(spec.dtype.as_numpy_dtype), spec.dtype)


def _as_list(tensor: Any) -> list[Any]:
    array = np.atleast_1d(tensor.numpy())
    return (np.vectorize(bytes.decode, otypes=[object])(array) if array.dtype == object else array).tolist()


def _spark_type(spec: Any) -> types.DataType:
    dtype = spec.dtype
    kinds = [
        (dtype.is_floating, types.DoubleType),
        (dtype.is_integer, types.LongType),
        (dtype.is_bool, types.BooleanType),
    ]
    kind: types.DataType = next((each for fits, each in kinds if fits), types.StringType)()
    for _ in range((spec.shape.rank or 1) - 1):
        kind = types.ArrayType(kind)
    return kind
