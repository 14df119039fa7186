"""Matches a model's inputs and outputs with the columns of a source."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras

from streamfit.config.settings import ModelSettings
from streamfit.errors import ConfigError, InputError
from streamfit.learning.signature import Signature, Use
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, listing, sources

_UNNAMED = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
_NO_TENSOR = ("date", "timestamp")
Inputs = dict[str, Column]


def bind(
    model: keras.Model, build: Callable[[], keras.Model], fields: Sequence[Column], settings: ModelSettings
) -> tuple[keras.Model, Signature]:
    """A model that declares no inputs is tried with each likely form of them, and built again after a miss."""
    found = _Found(fields, settings)
    if declared := declared_inputs(model):
        inputs = {name: _declared(name, tensor, len(declared), found) for name, tensor in declared.items()}
        return model, _signature(model, inputs, "declared", model.outputs, found)
    failures = []
    for packing, inputs in _guesses(model, found):
        tensors = {name: keras.KerasTensor((None, *each.shape), each.dtype) for name, each in inputs.items()}
        try:
            outputs = model(pack_inputs(model, packing, tensors))
        except Exception as error:
            failures.append(error)
            model = build()
        else:
            return model, _signature(model, inputs, packing, keras.tree.flatten(outputs), found)
    failures[0].add_note(f"It was fed the columns {listing(found.features)}; `inputs` chooses others.")
    raise failures[0]


def declared_inputs(model: keras.Model) -> dict[str, Any]:
    """In the order that Keras flattens them. The keys of a dictionary of inputs beat the tensors' names."""
    structure = _input_structure(model)
    if structure is None:
        return {}
    return {
        path[-1] if path and isinstance(path[-1], str) else tensor.name: tensor
        for path, tensor in keras.tree.flatten_with_path(structure)
    }


def pack_inputs(model: keras.Model, packing: str, tensors: dict[str, Any]) -> Any:
    if packing == "declared":
        return keras.tree.pack_sequence_as(_input_structure(model), list(tensors.values()))
    return tensors if packing == "dict" else next(iter(tensors.values()))


def pack_labels(tensors: dict[str, Any]) -> Any:
    """Keras matches a list with the outputs in their flattened order."""
    values = list(tensors.values())
    return values if len(values) > 1 else values[0] if values else None


def _input_structure(model: keras.Model) -> Any:
    functional = model._functional if isinstance(model, keras.Sequential) else model
    return getattr(functional, "_inputs_struct", None)


class _Found:
    """The source's columns, and the settings that say how to read them."""

    def __init__(self, fields: Sequence[Column], settings: ModelSettings) -> None:
        self.settings = settings
        self.fields = {field.name: field for field in fields}
        spoken_for = {find_column(name, self.fields) for name in (*settings.labels, settings.weight) if name}
        chosen = (settings.inputs,) if isinstance(settings.inputs, str) else settings.inputs
        self.features = list(chosen or (name for name in self.fields if name not in spoken_for))

    def get(self, name: str) -> Column | None:
        return self.fields.get(find_column(name, self.fields) or "")

    def require(self, name: str) -> Column:
        if not (field := self.get(name)):
            raise InputError(f"The source has no column {name!r}. Found: {listing(list(self.fields))}.")
        return field

    def joined(self, name: str, dtype: str) -> Column:
        """The one feature, or else all of them side by side."""
        if not self.features:
            raise InputError(f"No column is left to feed the model. Found: {listing(list(self.fields))}.")
        fields = [self.require(feature) for feature in self.features]
        if len(fields) == 1:
            return Column(fields[0].name, dtype, fields[0].shape or (1,))
        if unfit := [each.name for each in fields if each.shape]:
            raise InputError(
                f"The model's one input cannot be joined from {listing(self.features)}, as {listing(unfit)} "
                "holds vectors. Name its column with `inputs`, or name the model's Input after it."
            )
        return Column(name, dtype, (len(fields),), parts=tuple(self.features))


def _declared(name: str, tensor: Any, count: int, found: _Found) -> Column:
    shape = tuple(tensor.shape[1:])
    unnamed = _UNNAMED.fullmatch(name) and not found.get(name)
    pictures = [each for each in found.features if (field := found.get(each)) and field.dtype == "binary"]
    if count == 1 and unnamed and len(shape) > 1 and len(pictures) == 1:
        column = Column(pictures[0], tensor.dtype, ())
    elif count == 1 and (found.settings.inputs or unnamed):
        column = found.joined(name, tensor.dtype)
        if column.parts and None not in shape and math.prod(shape) != column.size:
            raise InputError(
                f"The model's input takes {math.prod(shape)} values, and the source has {column.size} feature "
                f"columns: {listing(found.features)}. Choose them with `inputs`, or name the model's Input."
            )
    elif _UNNAMED.fullmatch(name):
        raise ConfigError("Name each of the model's inputs after its column: keras.Input(..., name=...).")
    else:
        field = found.get(name)
        column = Column(name, tensor.dtype, (field.shape or (1,)) if field else ())
    if None in shape:
        shape = _fill_in(shape, column)
    return replace(column, shape=shape, bounds=_id_bounds(tensor))


def _fill_in(shape: tuple[int | None, ...], column: Column) -> tuple[int, ...]:
    if len(shape) == len(column.shape):
        return tuple(size or seen for size, seen in zip(shape, column.shape, strict=True))
    known = math.prod(size for size in shape if size)
    if shape.count(None) > 1 or not column.shape or column.size % known:
        raise InputError(f"The data does not tell the shape of input {column.name!r}. Give its Input a full one.")
    return tuple(size or column.size // known for size in shape)


def _id_bounds(tensor: Any) -> tuple[int, int] | None:
    """An id beyond an embedding's table fails the step on a CPU, and reads zeros on a GPU."""
    users = [node.operation for node in tensor._keras_history.operation._outbound_nodes]
    sizes = [layer.input_dim for layer in users if isinstance(layer, keras.layers.Embedding)]
    return (0, min(sizes) - 1) if sizes else None


def _guesses(model: keras.Model, found: _Found) -> Iterator[tuple[Any, Inputs]]:
    joined = found.joined("features", "float32") if len(found.features) < 2 else None
    named = {name: _as_found(found.require(name), found.settings) for name in found.features}
    wants_names = not isinstance(model, keras.Sequential)
    if joined:
        yield "tensor", named
    if wants_names:
        yield "dict", named
    if not joined:
        text = all(column.dtype == "string" for column in named.values())
        yield "tensor", {"features": found.joined("features", "string" if text else "float32")}


def _as_found(field: Column, settings: ModelSettings) -> Column:
    if field.name in settings.classes or (field.dtype == "int64" and not field.shape):
        dtype = "int64"
    elif field.dtype in ("string", *_NO_TENSOR):
        dtype = "string"
    else:
        dtype = "float32"
    return Column(field.name, dtype, field.shape or (1,))


def _signature(model: keras.Model, inputs: Inputs, packing: Any, outputs: list[Any], found: _Found) -> Signature:
    settings = found.settings
    columns: list[Column] = []

    def use(wanted: Column) -> Use:
        stored = wanted.dtype if wanted.dtype != "bfloat16" else "float32"
        column = replace(wanted, dtype=stored, classes=settings.classes.get(wanted.name, ()))
        column = replace(column, fill=_fill(column, settings))
        for index, other in enumerate(columns):
            if other.name == column.name:
                if other.size != column.size or (other.dtype == "string") != (column.dtype == "string"):
                    raise ConfigError(f"The model uses column {column.name!r} in two forms that do not agree.")
                return Use(index, wanted.dtype, wanted.shape)
        columns.append(column)
        return Use(len(columns) - 1, wanted.dtype, wanted.shape)

    used_inputs = {name: use(column) for name, column in inputs.items()}
    labels = {each.name: use(each) for each in _labels(model, outputs, found)}
    weight = use(Column(settings.weight, "float32")) if settings.weight else None
    read = [name for column in columns for name in sources(column)]
    for key, names in (("classes", settings.classes), ("fill", settings.fill)):
        if unused := [name for name in names if name not in read]:
            raise ConfigError(f"`{key}` names {listing(unused)}, but the model reads {listing(read)}.")
    return Signature(tuple(columns), used_inputs, packing, labels, weight)


def _fill(column: Column, settings: ModelSettings) -> Any:
    fills = {settings.fill.get(name) for name in sources(column)}
    if len(fills) > 1:
        raise ConfigError(f"`fill` must be the same for all columns of one input: {listing(column.parts)}.")
    return fills.pop()


def _labels(model: keras.Model, outputs: list[Any], found: _Found) -> Iterator[Column]:
    names = list(found.settings.labels)
    output_names = list(getattr(model, "output_names", None) or ())
    if sorted(names) == sorted(output_names):
        names = output_names
    if isinstance(model.loss, dict):
        losses = [model.loss.get(name) for name in output_names or sorted(model.loss)]
    else:
        losses = keras.tree.flatten(model.loss)
    if len(losses) != len(outputs):
        losses = losses[:1] * len(outputs)
    scored = [(output, loss) for output, loss in zip(outputs, losses, strict=True) if loss is not None]
    if scored and len(names) != len(scored):
        raise ConfigError(f"The model has a loss for {len(scored)} outputs, so `label` must name that many.")
    for index, name in enumerate(names):
        output, loss = scored[index] if scored else (outputs[0], None)
        yield _label(name, tuple(output.shape[1:]), loss, found.get(name))


def _label(name: str, output: tuple[Any, ...], loss: Any, field: Column | None) -> Column:
    title = (loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)).lower()
    title = title.replace("_", "")
    if output and None not in output and title == "sparsecategoricalcrossentropy":
        lowest = min(getattr(loss, "ignore_class", None) or 0, 0)
        highest = max(getattr(loss, "ignore_class", None) or 0, output[-1] - 1)
        return Column(name, "int32", output[:-1], bounds=(lowest, highest))
    if title == "categoricalcrossentropy" and field and not field.shape:
        raise ConfigError(f"Label {name!r} holds one class a row, so use sparse_categorical_crossentropy.")
    if None not in output and (field is None or field.dtype == "binary" or field.size == math.prod(output)):
        return Column(name, "float32", output)
    return Column(name, "float32", field.shape if field else ())
