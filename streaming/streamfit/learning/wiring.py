"""Follows values through a model, to say what feeds each layer that has state."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

import keras
import tensorflow as tf

from streamfit.learning import keras_compat
from streamfit.learning.keras_compat import Call
from streamfit.learning.packing import column_specs, model_data
from streamfit.protocol.schema import Signature

Places = list[frozenset[int | str]]
"""As `Entry.feeds`, with a layer's id or an input's label for each source."""
_COMMUTATIVE = ("Add", "Multiply", "Average", "Maximum", "Minimum")


class _Flow(NamedTuple):
    """Where a tensor comes from."""

    places: Places
    inputs: frozenset[str]
    trail: str
    """A hash of the operations since the sources in `places`."""


class Wiring:
    """The graph of one model, in which a nested model is a single layer. It is empty for any other layer."""

    def __init__(self, model: keras.Layer, input_labels: Sequence[str] = ()) -> None:
        self.feeds: dict[int, Places] = defaultdict(list)
        self.inputs: dict[int, set[str]] = defaultdict(set)
        """By a layer's id, the inputs that reach it, if the model has several."""
        self._surroundings: dict[int | str, list[str]] = defaultdict(list)
        inputs, calls, outputs = _graph(model)
        labels = input_labels if len(input_labels) > 1 else [str(number + 1) for number in range(len(inputs))]
        flows = {
            id(tensor): _Flow([frozenset([label])], frozenset([label] if len(labels) > 1 else []), "")
            for tensor, label in zip(inputs, labels, strict=False)
        }
        uses = Counter(id(call.operation) for call in calls)
        for call in calls:
            flow = self._follow(call, [flows[id(each)] for each in call.inputs], uses[id(call.operation)] > 1)
            flows |= dict.fromkeys(map(id, call.outputs), flow)
        self.outputs = [flows[id(each)].places for each in outputs]

    def config(self, layer: keras.Layer) -> str:
        """A hash of the layer's settings, and of the operations without weights just before and after it."""
        return digest([_settings(layer), sorted(self._surroundings[id(layer)])])

    def _follow(self, call: Call, given: list[_Flow], is_shared: bool) -> _Flow:
        operation = id(call.operation)
        trails = [each.trail for each in given]
        if _is_commutative(call):
            places, trails = _overlaid(each.places for each in given), sorted(trails)
        else:
            places = list(dict.fromkeys(place for each in given for place in each.places))
        inputs = frozenset(label for each in given for label in each.inputs)
        step = digest([_settings(call.operation), _plain(call.arguments)])
        self.feeds[operation] = _overlaid([self.feeds[operation], places])
        self.inputs[operation] |= inputs
        self._surroundings[operation].append(digest(trails))
        if _is_source(call.operation):  # the uses of a shared layer differ only by what feeds them
            return _Flow([each | {operation} for each in places] if is_shared else [frozenset([operation])], inputs, "")
        for source in {source for place in places for source in place}:
            self._surroundings[source].append(step)
        return _Flow(places, inputs, digest([step, trails]))


def columns_reaching(model: keras.Model, signature: Signature) -> dict[int, set[str]]:
    """By a weight's id, the columns whose values it is first combined with. A trace shows that for any `call`."""
    trace = tf.function(
        lambda *columns: keras_compat.predict(model, model_data(model, signature, columns)[0], False), autograph=False
    )
    found: dict[int, set[str]] = defaultdict(set)
    try:
        graph = trace.get_concrete_function(*column_specs(signature)).graph
    except Exception:  # a model with steps of its own need not be callable
        return found
    weights = {id(weight.value.handle): id(weight) for weight in model.weights}
    origins: dict[tf.Operation, set[int | str]] = {
        **{each.op: {column.name} for each, column in zip(graph.inputs, signature.columns, strict=False)},
        **{inner.op: {weights[id(outer)]} for outer, inner in graph.captures if id(outer) in weights},
    }
    for operation in graph.get_operations():
        given = origins.get(operation) or {each for tensor in operation.inputs for each in origins.get(tensor.op, ())}
        columns = {each for each in given if isinstance(each, str)}
        for weight in (each for each in given if isinstance(each, int)):
            found[weight] |= columns
        origins[operation] = {*columns} or given
    return found


def has_vocabulary(layer: keras.Layer) -> bool:
    """Whether the layer decides which row of an embedding a value gets."""
    return isinstance(layer, keras.layers.Hashing | keras.layers.Discretization) or hasattr(layer, "get_vocabulary")


def digest(value: object, length: int = 8) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _graph(model: keras.Layer) -> tuple[Sequence[object], list[Call], Sequence[object]]:
    if (inputs := keras_compat.input_structure(model)) is not None:
        outputs = keras_compat.output_structure(model)
        return keras.tree.flatten(inputs), keras_compat.calls(model), keras.tree.flatten(outputs)
    if not isinstance(model, keras.Sequential):
        return [], [], []
    links = [object() for _ in range(len(model.layers) + 1)]  # Keras makes no graph of one that takes a dictionary
    return links[:1], [Call(each, [links[n]], [links[n + 1]], []) for n, each in enumerate(model.layers)], links[-1:]


def _is_source(operation: keras.Operation) -> bool:
    if not isinstance(operation, keras.Layer):
        return False
    return bool(operation.weights) or any(map(has_vocabulary, keras_compat.all_layers(operation)))


def _is_commutative(call: Call) -> bool:
    kind = type(call.operation)
    if kind is keras.layers.Dot:
        return set(call.outputs[0].shape[1:]) <= {1} if isinstance(call.outputs[0], keras.KerasTensor) else False
    return kind.__name__ in _COMMUTATIVE and kind.__module__.startswith("keras.")


def _overlaid(several: Iterable[Places]) -> Places:
    return [frozenset().union(*filter(None, places)) for places in zip_longest(*several)]


def _settings(operation: keras.Operation) -> list[object]:
    found: list[object] = [type(operation).__name__]
    if isinstance(operation, keras.Layer):
        found += map(_settings, keras_compat.sublayers(operation))
    with suppress(Exception):  # a layer of the user's need not have a config
        if isinstance(operation, keras.layers.Lambda):
            function = operation.function
            code, cells = function.__code__, [cell.cell_contents for cell in function.__closure__ or ()]
            found += [code.co_code, _plain([code.co_names, code.co_consts, function.__defaults__, cells])]
            found.append(_plain(list(operation.arguments.values())))
        elif not isinstance(operation, keras.Model):
            found += [(key, _plain(value)) for key, value in sorted(operation.get_config().items()) if key != "name"]
    return found


def _plain(value: object) -> object:
    """The part of a value that prints the same in every process."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, slice):
        return _plain([value.start, value.stop, value.step])
    return value if isinstance(value, str | int | float) else None
