"""Follows one made-up row through a model, to see which values reach which place of each layer's input.

Each layer with weights gives a stand-in for its output. Gradients then lead from the next layer's input back to those
stand-ins, through any code at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import IdEmbedding, Ids, Numbers, Output
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.packing import column_specs, model_inputs
from streamfit.learning.wiring import has_vocabulary
from streamfit.protocol.schema import Signature
from streamfit_connectors.records.contract import Column

USUAL = 0.5
NORMALISING = (
    *(keras.layers.BatchNormalization, keras.layers.Normalization, keras.layers.PReLU),
    *(keras.layers.LayerNormalization, keras.layers.GroupNormalization, keras.layers.RMSNormalization),
)
"""Layers whose weights go with the places of their input, which are also those of their output."""

_WHOLE = (Ids, IdEmbedding, Numbers, Output, keras.layers.RNN, keras.layers.CategoryEncoding)
_FIRST_MARK = 1 << 20

Fill = Callable[[keras.Layer | None], float | np.ndarray | None]
"""Gives a layer's output before its activation, for each unit or for all, or None to pass its input on."""


class Mark(NamedTuple):
    """Where an id comes from. No gradient follows one, so it is given a value that says so."""

    column: Column
    vocabulary: keras.Layer | None = None


@dataclass(eq=False)
class Use:
    """One call of a layer, or else a column of floats."""

    layer: Any
    column: Column | None = None
    mark: Mark | None = None
    repeat: int = 0
    """Counts the earlier calls of the same layer."""
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


class Origin(NamedTuple):
    """An element of a stand-in, by its index without the row."""

    use: Use
    output: int
    element: tuple[int, ...]


class Trace:
    """One such call. Making it raises whatever the model does."""

    def __init__(
        self, model: keras.Model, signature: Signature, with_marks: bool, fill: Fill = lambda _: USUAL
    ) -> None:
        self.uses: list[Use] = []
        self.again = lambda other: Trace(model, signature, with_marks, other)
        self._fill, self._with_marks = fill, with_marks
        self._marks: list[Mark] = []
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        self._origins: dict[tuple[int, int], list[list[Origin]]] = {}
        layers = list(_leaves(model))
        self._calls = {id(each): each.call for each in layers}
        with self._tape, keras_compat.overriding_all(layers, "call", self._call):
            specs = column_specs(signature)
            columns = [self._column(*each) for each in zip(signature.columns, specs, strict=False)]
            lengths = [tf.ones([1], tf.int32) for _ in signature.ragged]
            inputs = model_inputs(model, signature, [*columns, *lengths])
            self.outputs = keras.tree.flatten(keras_compat.predict(model, inputs, training=False))
        self._places = [
            (use, number) for use in self.uses for number, each in enumerate(use.outputs) if _is_float(each)
        ]

    def first_use(self, layer: keras.Layer) -> Use:
        return next(each for each in self.uses if each.layer is layer)

    def mark_in(self, value: Any) -> Mark | None:
        """The mark that an element holds, if any."""
        number = value.removeprefix(b"mark") if isinstance(value, bytes) else value
        try:
            place = int(number) - _FIRST_MARK
        except (ValueError, OverflowError):
            return None
        return self._marks[place] if 0 <= place < len(self._marks) else None

    def origins(self, tensor: Tensor, axis: int = -1) -> list[list[Origin]]:
        """For each place along an axis, an element of each stand-in that reaches this place alone, earliest first."""
        if (id(tensor), axis) not in self._origins:
            found: list[list[Origin]] = [[] for _ in range(tensor.shape[axis])]
            for (use, output), places in self.destinations(tensor, axis).items():
                reached, firsts = np.unique(places, return_index=True)
                for place, first in zip(reached.tolist(), firsts.tolist(), strict=True):
                    if place >= 0:
                        found[place].append(Origin(use, output, tuple(map(int, np.unravel_index(first, places.shape)))))
            self._origins[id(tensor), axis] = found
        return self._origins[id(tensor), axis]

    def destinations(self, tensor: Tensor, axis: int = -1) -> dict[tuple[Use, int], np.ndarray]:
        """For each stand-in that reaches the tensor, the place that each element reaches: -1 for none or several."""
        count = tensor.shape[axis]
        plain = self._gradients(tensor, axis, np.ones(count))
        is_coarse = any(each.dtype.size < 4 for each in (tensor, *(use.outputs[number] for use, number in plain)))
        base, tolerance = (16, 2e-2) if is_coarse else (4096, 1e-4)
        places = {key: np.zeros(each.shape) for key, each in plain.items()}
        weights, worth = _uneven(count), 1
        with np.errstate(all="ignore"):
            while worth < count:  # a digit at a time, as a float holds only so many
                for key, each in self._gradients(tensor, axis, np.arange(count) // worth % base, plain).items():
                    places[key] += worth * np.round(each / plain[key])
                worth *= base
            found = {}
            for key, each in self._gradients(tensor, axis, weights, plain).items():
                guess = np.clip(np.nan_to_num(places[key]), 0, count - 1).astype(np.int64)
                found[key] = np.where(np.abs(each / plain[key] - weights[guess]) < tolerance, guess, -1)
        return found

    def units_reaching(self, tensor: Tensor, places: np.ndarray) -> dict[int, np.ndarray]:
        """By a layer's id or a column's: which of its units move any of these places of the tensor's last axis."""
        found: dict[int, np.ndarray] = {}
        for (use, _), gradient in self._gradients(tensor, -1, places * _uneven(len(places))).items():
            units = (gradient != 0).reshape(-1, *gradient.shape[-1:] or [1]).any(axis=0)
            known = found.get(owner := id(use.layer or use.column), units)
            found[owner] = known | units if known.shape == units.shape else known
        return found

    def _gradients(
        self, tensor: Tensor, axis: int, weights: np.ndarray, among: Any = None
    ) -> dict[tuple[Use, int], np.ndarray]:
        keys = list(self._places if among is None else among)
        if not (keys and _is_float(tensor)):
            return {}
        shape = [1] * tensor.shape.rank
        shape[axis] = -1
        given = tf.cast(np.broadcast_to(weights.reshape(shape), tensor.shape).astype(np.float64), tensor.dtype)
        found = self._tape.gradient(tensor, [use.outputs[number] for use, number in keys], given)
        return {
            key: tf.convert_to_tensor(each).numpy()[0].astype(np.float64)
            for key, each in zip(keys, found, strict=True)
            if each is not None
        }

    def _column(self, column: Column, spec: tf.TensorSpec) -> Tensor:
        blank = tf.zeros([size or 1 for size in spec.shape], spec.dtype)
        if not _is_float(blank):
            return self._marked(blank, Mark(column))
        self.uses.append(use := Use(None, column))
        use.outputs = [self._stand_in(blank, None, None)]
        return use.outputs[0]

    def _call(self, layer: keras.Layer, *arguments: Any, **keywords: Any) -> Any:
        call = self._calls[id(layer)]
        if not tf.executing_eagerly():
            return call(*arguments, **keywords)
        use = Use(layer, repeat=sum(each.layer is layer for each in self.uses))
        use.inputs = [each for each in keras.tree.flatten(arguments) if isinstance(each, tf.Tensor)]
        if len(use.inputs) == 1 and not isinstance(layer, Ids | Numbers) and use.inputs[0].shape.num_elements():
            use.mark = self.mark_in(use.inputs[0].numpy().flat[0] if use.inputs[0].shape.rank else None)
        with self._tape.stop_recording():
            is_id = use.mark and use.inputs[0].dtype != tf.string  # a mark would lie outside any table
            real = call(*(tf.zeros_like(use.inputs[0]), *arguments[1:]) if is_id else arguments, **keywords)

        def stand_in(output: Any) -> Any:
            if not isinstance(output, tf.Tensor) or not output.shape.rank:
                return output
            if has_vocabulary(layer) and getattr(layer, "output_mode", "int") != "int":
                output = tf.cast(output, keras.config.floatx())  # a one-hot vector, which has a place for each word
            if _is_float(output):
                return self._stand_in(output, layer, use.inputs[0] if use.inputs else None)
            column = use.mark.column if use.mark else Column("", "string")
            return self._marked(output, Mark(column, layer)) if has_vocabulary(layer) else output

        result = keras.tree.map_structure(stand_in, real)
        use.outputs = [each for each in keras.tree.flatten(result) if isinstance(each, tf.Tensor) and each.shape.rank]
        self.uses.append(use)
        return result

    def _stand_in(self, like: Tensor, layer: keras.Layer | None, given: Tensor | None) -> Tensor:
        fill = self._fill(layer)
        with self._tape.stop_recording():
            values = tf.cast(
                given if fill is None else np.broadcast_to(fill, like.shape).astype(np.float64), like.dtype
            )
            is_activated = isinstance(layer, keras.layers.Dense) or hasattr(layer, "kernel_size")
            values = tf.identity(layer.activation(values) if layer and is_activated and layer.activation else values)
        self._tape.watch(values)
        return values

    def _marked(self, like: Tensor, mark: Mark) -> Tensor:
        if not self._with_marks or like.dtype not in (tf.string, tf.int32, tf.int64):
            return like
        self._marks.append(mark)
        number = _FIRST_MARK + len(self._marks) - 1
        return tf.fill(like.shape, f"mark{number}" if like.dtype == tf.string else tf.constant(number, like.dtype))


def trace(model: keras.Model, signature: Signature, state: Sequence[keras.Variable]) -> Trace | None:
    """None if the model cannot be called on a made-up row. `state` is put back, as a call may draw random numbers."""
    before = [each.value.read_value() for each in state]
    try:
        for with_marks in (True, False):
            try:
                return Trace(model, signature, with_marks)
            except Exception:  # the model's own code need not accept a mark, nor be callable at all
                continue
        return None
    finally:
        for variable, value in zip(state, before, strict=True):
            variable.value.assign(value)


def _leaves(parent: keras.Layer) -> Iterator[keras.Layer]:
    found: dict[int, keras.Layer] = {}
    for layer in keras_compat.sublayers(parent):
        is_innermost = layer.weights and not any(each.weights for each in keras_compat.sublayers(layer))
        is_leaf = isinstance(layer, _WHOLE) or has_vocabulary(layer) or is_innermost
        found |= {id(each): each for each in ([layer] if is_leaf else _leaves(layer))}
    yield from found.values()


def _is_float(tensor: Tensor) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating


def _uneven(count: int) -> np.ndarray:
    """Weights between 1 and 2, of which no few add up to another."""
    return np.random.default_rng(0).uniform(1, 2, count)
