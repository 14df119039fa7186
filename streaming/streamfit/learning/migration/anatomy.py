"""Works out what each row and column of a model's weights stands for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import Effects, IdEmbedding, Ids, Numbers, Output, Stack
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.migration.axes import LABEL, NOTHING, UNTRACED, Axes, Axis, Name
from streamfit.learning.migration.tracing import NORMALISING, Origin, Trace, Use, trace
from streamfit.learning.migration.vocabularies import vocabulary_of
from streamfit.learning.naming import seed_states
from streamfit.learning.wiring import has_vocabulary
from streamfit.protocol.schema import Signature
from streamfit.store.layout import input_key
from streamfit_connectors.records.contract import Column

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_CELLS = (keras.layers.SimpleRNNCell, keras.layers.GRUCell, keras.layers.LSTMCell)
_MOST_NAMES = 3


class Anatomy:
    """The `Axes` of a live model, and the trace behind them. `keys` has the layout's, by each object's id."""

    def __init__(self, model: keras.Model, signature: Signature, keys: Mapping[int, str]) -> None:
        self.keys = keys
        read = [signature.columns[each.column] for each in signature.inputs.values()]
        self.axes = Axes(only_input=read[0].name if len(read) == 1 else None)
        layers = filter(has_vocabulary, keras_compat.all_layers(model))
        self.axes.vocabularies = {keys[id(each)]: vocabulary_of(each) for each in layers if id(each) in keys}
        self.axes.vocabularies |= {input_key(each.name): {"words": list(each.classes)} for each in read if each.classes}
        self.trace = trace(model, signature, seed_states(model))
        self.uses = [each for each in self.trace.uses if each.layer and not each.repeat] if self.trace else []
        """The first of each layer."""
        self.axes.fields = {
            self.key_of(each): each.layer.field_names for each in self.uses if isinstance(each.layer, Ids)
        }
        self._aliases: dict[int, list[list[Name]]] = {}
        self._name_units(self._name_outputs(signature))
        for use in self.uses:
            self.axes.weights |= {keys[id(weight)]: axes for weight, axes in self._axes(use) if id(weight) in keys}

    def key_of(self, use: Use) -> str:
        if use.column:
            return input_key(use.column.name)
        if isinstance(use.layer, keras.layers.CategoryEncoding) and (mark := use.mark):
            return self.keys.get(id(mark.vocabulary), input_key(mark.column.name))
        return self.keys.get(id(use.layer), NOTHING if isinstance(use.layer, Ids | Numbers) else UNTRACED)

    def names_along(self, tensor: Tensor, axis: int = -1) -> list[list[Name]]:
        assert self.trace is not None
        found = []
        values = np.moveaxis(tensor.numpy(), axis, 0).reshape(tensor.shape[axis], -1)[:, 0].tolist()
        for origins, value in zip(self.trace.origins(tensor, axis), values, strict=True):
            names = [name for origin in origins for name in self._names(origin)]
            if not names and (mark := self.trace.mark_in(value)):  # a whole number that was cast
                names = [(input_key(mark.column.name), "0")]
            found.append([*names[: _MOST_NAMES - 1], *names[_MOST_NAMES - 1 :][-1:]] or [(UNTRACED, "")])
        return found

    def _names(self, origin: Origin) -> list[Name]:
        use, layer = origin.use, origin.use.layer
        *outer, unit = origin.element or (0,)
        steps = [f"{axis}:{place}" for axis, place in enumerate(outer) if place]
        if isinstance(layer, Ids):
            steps = [layer.field_names[outer[0]]]
        elif use.mark or use.repeat or origin.output:
            steps += [use.mark.column.name if use.mark else f"call {use.repeat}"] * bool(use.mark or use.repeat)
            steps += [f"output {origin.output}"] * bool(origin.output)
        if use.column and use.column.parts:
            return [(input_key(use.column.parts[unit]), "0")]
        if _passes_names_on(use):
            return [(source, "/".join([*steps, value])) for source, value in self._passed_on(use)[unit]]
        return [
            (self.key_of(use), "/".join([*steps, layer.value_names[unit] if isinstance(layer, Numbers) else str(unit)]))
        ]

    def _passed_on(self, use: Use) -> list[list[Name]]:
        if id(use) not in self._aliases:
            self._aliases[id(use)] = self.names_along(use.inputs[0])
        return self._aliases[id(use)]

    def heads_in(self, traced: Trace) -> list[Tensor]:
        """The tensors that predict: the model's outputs, or else what its `Output` layers are given to go by."""
        return [tensor for tensor, _, _ in _heads(traced)]

    def _name_outputs(self, signature: Signature) -> list[tuple[Tensor, list[str]]]:
        """Returns each head that has a label, with what each of its places predicts."""
        columns = {name: signature.columns[use.column] for name, use in signature.labels.items()}
        labels = {name: "+".join(column.parts or [column.name]) for name, column in columns.items()}
        self.axes.outputs = [[labels.get(name, ""), name] for name in signature.outputs]
        found = []
        for tensor, number, layer in _heads(self.trace) if self.trace else ():
            if layer:
                found.append((tensor, layer.label.value_names))
            elif column := columns.get("".join(signature.outputs[number : number + 1])):
                found.append((tensor, _predicted(column, tensor.shape[-1])))
        for number, tensor in enumerate(self.trace.outputs[: len(signature.outputs)] if self.trace else ()):
            if layer := _output_layer(self.uses, tensor):  # it knows its label even in a model from a file
                self.axes.outputs[number][0] = layer.label.column
        return found

    def _name_units(self, heads: Sequence[tuple[Tensor, list[str]]]) -> None:
        """A unit that is a label's prediction, or is added to an earlier value, goes wherever that goes."""
        for tensor, predicted in heads:
            for use, places in self._one_to_one(tensor):
                own = self._aliases.setdefault(id(use.layer), [[] for _ in places])
                for unit in np.flatnonzero(places >= 0).tolist():
                    own[unit].insert(0, (LABEL, predicted[places[unit]]))
        taking = [use.inputs[0] for use in self.uses if _kernel(use) is not None]
        tied: set[int] = set()
        for tensor in taking:
            origins = self.trace.origins(tensor) if self.trace else []
            for use, places in self._one_to_one(tensor) if any(len(each) > 1 for each in origins) else ():
                if places.min() >= 0 and origins[places[0]][0].use is not use and id(use.layer) not in tied:
                    tied.add(id(use.layer))
                    own = self._aliases.setdefault(id(use.layer), [[] for _ in places])
                    for unit, place in enumerate(places):
                        own[unit].append(self._names(origins[place][0])[0])

    def _one_to_one(self, tensor: Tensor) -> Iterator[tuple[Use, np.ndarray]]:
        """The layers of whose units no two reach the same place, with each unit's place."""
        assert self.trace is not None
        for (use, _), places in self.trace.destinations(tensor).items():
            rows = places.reshape(-1, *places.shape[-1:] or [1])
            reached = rows[0][rows[0] >= 0]
            if (
                use.layer
                and len(use.outputs) == 1
                and (rows == rows[0]).all()
                and 0 < len(reached) == len(set(reached))
            ):
                yield use, rows[0]

    def _units(self, use: Use, count: int) -> Axis:
        aliases = self._aliases.get(id(use.layer)) or [[] for _ in range(count)]
        return Axis([[*each, (self.key_of(use), str(unit))] for unit, each in enumerate(aliases)])

    def _axes(self, use: Use) -> Iterator[tuple[keras.Variable, list[Axis]]]:
        layer, key = use.layer, self.key_of(use)
        assert layer is not None

        def own(values: Sequence[str]) -> Axis:
            return Axis([[(key, each)] for each in values])

        def along_last(weights: Sequence[keras.Variable], axis: Axis) -> Iterator[tuple[keras.Variable, list[Axis]]]:
            fitting = (each for each in weights if each.shape and each.shape[-1] == len(axis.names or ()))
            return ((each, [*[Axis()] * (len(each.shape) - 1), axis]) for each in fitting)

        if (kernel := _kernel(use)) is not None:
            taken = Axis(self.names_along(use.inputs[0]), is_input=True)
            if isinstance(layer, keras.layers.RNN):
                cell, gates = layer.cell, kernel.shape[-1] // layer.cell.units
                units = own([f"{gate}:{unit}" for gate in range(gates) for unit in range(cell.units)])
                yield from along_last(cell.weights, units)
                yield cell.recurrent_kernel, [own(list(map(str, range(cell.units))))._replace(is_input=True), units]
            else:
                yield from along_last(layer.weights, units := self._units(use, kernel.shape[-1]))
            yield kernel, [*[Axis()] * (len(kernel.shape) - 2), taken, units]
        elif _passes_names_on(use):
            yield from along_last(layer.weights, Axis(self._passed_on(use)))
        elif isinstance(layer, keras.layers.Embedding):
            vocabulary = use.mark and self.keys.get(id(use.mark.vocabulary), input_key(use.mark.column.name))
            rows = Axis(vocabulary=vocabulary if vocabulary in self.axes.vocabularies else None)
            yield keras_compat.embedding_weight(layer), [rows, self._units(use, layer.output_dim)]
        elif isinstance(layer, Effects):
            yield from along_last(layer.weights, own(layer.column_names))
        elif isinstance(layer, IdEmbedding | Ids):
            yield from along_last(layer.weights, self._units(use, layer.output_dim))
        elif isinstance(layer, Numbers):
            yield from along_last(layer.weights, own(layer.scaled_names))
        elif isinstance(layer, Stack):
            numbers, effects, *opinion = use.inputs
            opinions = [self.names_along(each)[0] for each in opinion]
            terms = Axis(layer.term_names(key, self.names_along(numbers), self.names_along(effects, 1), opinions))
            values = own(layer.label.value_names)
            yield layer.kernel, [values, Axis(), terms]
            yield layer.curvature, [values, Axis(), terms, terms]


def _heads(traced: Trace) -> Iterator[tuple[Tensor, int, Output | None]]:
    """Each with its output's number, or with its layer."""
    for number, tensor in enumerate(traced.outputs):
        if isinstance(tensor, tf.Tensor) and tensor.shape.rank > 1 and not _output_layer(traced.uses, tensor):
            yield tensor, number, None
    for use in traced.uses:
        if isinstance(use.layer, Output) and len(use.inputs) != 2:  # a Stack with no opinion is given no scores
            yield use.inputs[-1], 0, use.layer


def _output_layer(uses: Sequence[Use], tensor: Tensor) -> Output | None:
    giving = (use.layer for use in uses if any(each is tensor for each in use.outputs))
    return next((each for each in giving if isinstance(each, Output)), None)


def _kernel(use: Use) -> keras.Variable | None:
    """The weight whose last two axes are the layer's input and its units, if it is of a kind that has one."""
    layer = use.layer
    if isinstance(layer, keras.layers.RNN):
        return layer.cell.kernel if type(layer.cell) in _CELLS else None
    is_plain = isinstance(layer, _CONVOLUTIONS) and layer.groups == 1 and layer.data_format == "channels_last"
    kernels = [each for each in layer.weights if each.name == "kernel"] if layer and use.inputs else []
    return kernels[0] if kernels and (is_plain or isinstance(layer, keras.layers.Dense)) else None


def _passes_names_on(use: Use) -> bool:
    return isinstance(use.layer, NORMALISING) and bool(use.inputs) and use.inputs[0].shape.rank > 1


def _predicted(column: Column, size: int) -> list[str]:
    """What each place of an output stands for."""
    if len(column.parts) == size:
        return list(column.parts)
    label = "+".join(column.parts or [column.name])
    if size == 1 and len(column.classes) == 2:
        return [f"{label}={column.classes[1]}"]
    if size == 1:
        return [label]
    return [f"{label}={column.classes[place] if place < len(column.classes) else place}" for place in range(size)]
