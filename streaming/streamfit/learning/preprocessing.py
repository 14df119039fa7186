"""Runs the layers that XLA cannot, such as `Hashing`, ahead of the steps and on many minibatches at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.packing import Columns, to_columns
from streamfit.learning.row_mixing import mixing_operation
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schema import Signature

_LAYERS = (
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)


class NotCompilableError(Exception):
    """Says why a model's steps cannot be compiled with XLA."""


class Preprocessing:
    """Cuts a step in two. It records what those layers give in a trace of `step`, and later plays that back to them."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        columns: Sequence[tf.TensorSpec],
        step: Callable[[Columns], object],
    ) -> None:
        self._columns = list(columns)
        self._layers = [each for each in keras_compat.all_layers(model) if _is_ahead(each)]
        _require_fixed_lengths(signature, columns, has_other_layers=bool(self._layers))
        self._calls: list[tuple[keras.Layer, Tensor]] = []
        """Each use of such a layer, with its result in the recording."""
        if self._layers:
            trace = tf.compat.v1.wrap_function(lambda *columns: self._record(step, columns), self._columns)
            inputs, outputs = trace.graph.inputs[: len(self._columns)], [each for _, each in self._calls]
            offered = trace.prune(inputs, outputs).graph.inputs[: len(inputs)]
            self._read = [index for index, each in enumerate(offered) if each.consumers()]
            pruned = trace.prune([inputs[index] for index in self._read], outputs)
            # Called directly, it would first print its arguments into an error that it then discards.
            wrapped = tf.function(lambda *columns: pruned(*columns), autograph=False)
            self._graph = wrapped.get_concrete_function(*(self._columns[index] for index in self._read))
        results = [tf.TensorSpec.from_tensor(each) for _, each in self._calls]
        self.specs = [*(each for each in self._columns if each.dtype != tf.string), *results]

    def __call__(self, columns: Columns) -> list[Tensor]:
        """Returns the rows as numbers alone, as `specs` describes them."""
        numbers = [each for each in columns if each.dtype != tf.string]
        tensors = [*numbers, *(self._graph(*(columns[index] for index in self._read)) if self._calls else ())]
        return [tf.ensure_shape(each, spec.shape) for each, spec in zip(tensors, self.specs, strict=True)]

    def of_arrays(self, rows: Rows) -> list[Any]:
        """The same for a node's own arrays, whose numbers keep their types."""
        numbers = [each for each, spec in zip(rows, self._columns, strict=True) if spec.dtype != tf.string]
        if not self._calls:
            return numbers
        read = to_columns([rows[index] for index in self._read], [self._columns[index] for index in self._read])
        return [*numbers, *map(np.asarray, self._graph(*read))]

    @contextmanager
    def played_back(self, prepared: Sequence[Tensor]) -> Iterator[Columns]:
        """Yields the columns for a trace of one step on these rows. Its strings are blank, and must lead nowhere."""
        rest, uses, rows = deque(prepared), deque(self._calls), prepared[0].shape[0]
        columns = [
            tf.zeros([rows, *(size or 1 for size in each.shape[1:])], tf.string)
            if each.dtype == tf.string
            else rest.popleft()
            for each in self._columns
        ]

        def play(layer: keras.Layer, _: object, inputs: Any) -> Tensor:
            if not uses or uses.popleft()[0] is not layer or keras.tree.flatten(inputs)[0].shape[0] != rows:
                raise NotCompilableError(f"{_named(layer)} does not get one value or list for each row")
            return rest.popleft()

        with keras_compat.wrapping_calls(self._layers, play):
            yield columns
        _require_unused([each for each in columns if each.dtype == tf.string])

    def _record(self, step: Callable[[Columns], object], columns: Columns) -> None:
        known = {each.op for each in columns}
        open_calls: list[keras.Layer] = []

        def record(layer: keras.Layer, call: Callable[[], Tensor], inputs: Any) -> Tensor:
            open_calls.append(layer)
            result = _piecewise(layer, inputs) if _is_for_each_of_joined(layer, inputs) else call()
            open_calls.pop()
            if not open_calls:  # one such layer may use another
                _require_fixed_shape(layer, result, columns[0].graph)
                _require_by_the_row(layer, keras.tree.flatten(inputs), known)
                known.add(result.op)
                self._calls.append((layer, result))
            return result

        with keras_compat.wrapping_calls(self._layers, record):
            step(columns)


def _require_fixed_lengths(signature: Signature, columns: Sequence[tf.TensorSpec], has_other_layers: bool) -> None:
    """Lists of strings may vary if they can only reach id tables, and those make lists of one length of them."""
    id_columns = columns[len(signature.columns) + len(signature.ragged) :]
    is_unfixed = not all(each.shape[1:].is_fully_defined() for each in id_columns)
    for column in (signature.columns[index] for index in signature.ragged):
        if column.dtype != "string" or has_other_layers or is_unfixed or not id_columns:
            raise NotCompilableError(
                f"the lists of `{column.name}` vary in length, and XLA would compile again for each"
            )
    if is_unfixed:
        raise NotCompilableError(
            "the ids that an IdEmbedding gets vary in number, and XLA would compile again for each"
        )


def _is_ahead(layer: keras.Layer) -> bool:
    """A subclass with a `call` of its own might do anything."""
    return any(type(layer).call is kind.call for kind in _LAYERS if isinstance(layer, kind))


def _is_for_each_of_joined(layer: keras.Layer, inputs: Any) -> bool:
    """Whether the layer gives a number for each string of a concatenation."""
    is_joined = tf.is_symbolic_tensor(inputs) and inputs.op.type == "ConcatV2" and inputs.dtype == tf.string
    return (
        is_joined and isinstance(layer, keras.layers.Hashing | keras.layers.StringLookup) and layer.output_mode == "int"
    )


def _piecewise(layer: keras.Layer, joined: Tensor) -> Tensor:
    """Joins the numbers instead. Joining the strings would take longer than hashing them."""
    *pieces, axis = joined.op.inputs
    return tf.concat([type(layer).call(layer, each) for each in pieces], axis)


def _require_fixed_shape(layer: keras.Layer, result: Any, graph: tf.Graph) -> None:
    if not isinstance(result, tf.Tensor) or result.dtype == tf.string:
        raise NotCompilableError(f"{_named(layer)} gives strings, or a sparse or ragged tensor")
    if result.graph is not graph:
        raise NotCompilableError(f"{_named(layer)} is called within a loop, a branch or a `tf.function`")
    if not result.shape[1:].is_fully_defined():
        remedy = ". Set its `output_sequence_length`" if isinstance(layer, keras.layers.TextVectorization) else ""
        raise NotCompilableError(f"the shape that {_named(layer)} gives depends on the minibatch{remedy}")


def _require_by_the_row(layer: keras.Layer, inputs: list[Any], known: set[tf.Operation]) -> None:
    if not all(tf.is_symbolic_tensor(each) and each.shape.rank and each.shape[0] is None for each in inputs):
        raise NotCompilableError(f"{_named(layer)} does not get one value or list for each row")
    if operation := mixing_operation(inputs, known):
        raise NotCompilableError(f"the input of {_named(layer)} passes through the operation {operation.type}")


def _require_unused(blanks: list[Tensor]) -> None:
    """XLA would not refuse an operation on them. It would work it out once, and train on the result for blank text."""
    readers = {each.op: each.op for each in blanks}
    """For each operation that depends on them, the last one on the way that took a string."""
    for operation in blanks[0].graph.get_operations() if blanks else ():
        fed = next((each for each in operation.inputs if each.op in readers), None)
        if fed is not None and operation.type != "Shape":
            readers[operation] = operation if fed.dtype == tf.string else readers[fed.op]
            if operation.op_def.is_stateful:
                raise NotCompilableError(f"XLA lacks the operation {readers[operation].type} on strings")


def _named(layer: keras.Layer) -> str:
    return f"the {type(layer).__name__} layer `{layer.name}`"
