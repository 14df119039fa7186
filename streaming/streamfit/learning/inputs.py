"""Matches a model's inputs with the columns of a source."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import keras
import tensorflow as tf

from streamfit.features.columns import column_of
from streamfit.layers import IdEmbedding
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.packing import pack_inputs
from streamfit.learning.probing import Lengths, Probe
from streamfit.learning.source_columns import SourceColumns
from streamfit.learning.whole_numbers import only_becomes_float, only_becomes_integer
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.protocol.features import Feature
from streamfit.protocol.schema import Packing
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import listing

_UNNAMED = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
_NO_TENSOR = ("date", "timestamp")
_MOST_SUBSETS = 32
Columns = dict[str, Column]


@dataclass(frozen=True)
class BoundInputs:
    """A built model, and the column for each of its inputs."""

    model: keras.Model
    packing: Packing
    columns: Columns
    outputs: Any
    """Symbolic tensors, nested as the model returns them."""
    lengths: Lengths | None = None
    """None unless some column is ragged."""
    widened: tuple[str, ...] = ()
    """The inputs that get floats, although the source's first records had whole numbers that the model would take."""


def bind_inputs(model: keras.Model, build: Callable[[], keras.Model], source: SourceColumns) -> BoundInputs:
    """Finds each input's column. A model that declares none is tried with each likely form, built anew for each."""
    _refuse_stateful(model)
    if keras_compat.input_structure(model) is not None:
        return _bind_declared(model, source)
    bound = _bind_guessed(model, build, source)
    _refuse_stateful(bound.model)  # it may make its layers only when it is built
    return bound


def _refuse_stateful(model: keras.Model) -> None:
    if stateful := [layer.name for layer in keras_compat.all_layers(model) if getattr(layer, "stateful", False)]:
        raise ConfigError(
            f"Layer {stateful[0]!r} is stateful: it takes row i of each minibatch to continue row i of the last. "
            "A stream's rows keep no such places, and its minibatches may be short. Remove stateful=True, and put "
            "each whole window in one row."
        )


def _bind_declared(model: keras.Model, source: SourceColumns) -> BoundInputs:
    tensors = _declared_tensors(model, source)
    columns = {name: _declared_column(name, tensor, len(tensors), source) for name, tensor in tensors.items()}
    outputs = keras_compat.output_structure(model)
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        outputs = outputs[0]  # as a call returns it
    bound = BoundInputs(model, "declared", columns, outputs)
    open_ended = {
        name: columns[name] if columns[name].ragged else source.ragged(columns[name], tuple(tensor.shape[2:]))
        for name, tensor in tensors.items()
        if tensor.shape[1:2] == (None,) and None not in tensor.shape[2:] and not columns[name].parts
    }
    bound = _with_lists(bound, open_ended) or bound
    for name, tensor in tensors.items():
        if not bound.columns[name].ragged:
            bound.columns[name] = replace(columns[name], shape=_full_shape(tensor, columns[name]))
    for name, tensor in tensors.items():
        if tensor.shape[0] and not Probe(model, "declared", bound.columns).takes_any_rows():
            raise ConfigError(
                f"The model works only on minibatches of {tensor.shape[0]} rows, the batch size of its input "
                f"{name!r}. A stream's minibatches may be short, so leave the Input's batch size open."
            )
    return bound


def _declared_tensors(model: keras.Model, source: SourceColumns) -> dict[str, Tensor]:
    """The inputs by name, in the order that Keras flattens them. The keys of a dictionary beat the tensors' names."""
    leaves = keras.tree.flatten_with_path(keras_compat.input_structure(model))
    keys = [path[-1] if path and isinstance(path[-1], str) else tensor.name for path, tensor in leaves]
    counts, tensors = Counter(keys), {}
    for key, (path, tensor) in zip(keys, leaves, strict=True):
        dotted = ".".join([*(step for step in path[:-1] if isinstance(step, str)), key])
        name = dotted if counts[key] > 1 or (source.get(dotted) and not source.get(key)) else key
        if name in tensors:
            raise ConfigError(f"Two of the model's inputs are called {name!r}. Name each after its own column.")
        tensors[name] = tensor
    return tensors


def _declared_column(name: str, tensor: Tensor, count: int, source: SourceColumns) -> Column:
    """The column for one input. Where the input's shape is open, it has the shape that the data suggests."""
    shape = tuple(tensor.shape[1:])
    if name in source.declared:
        return _feature_column(name, tensor, source.declared[name])
    unnamed = _UNNAMED.fullmatch(name) and not source.get(name)
    if count == 1 and unnamed and len(shape) > 1 and (picture := source.picture(math.prod(n or 0 for n in shape))):
        column = Column(picture, tensor.dtype, ())
    elif count == 1 and (source.settings.inputs or unnamed):
        column = source.joined(name, tensor.dtype)
        if column.parts and None not in shape and math.prod(shape) != column.size:
            raise InputError(
                f"The model's input takes {math.prod(shape)} values, and the source has {column.size} feature "
                f"columns: {listing(source.features)}. Choose them with `inputs`, or name the model's Input."
            )
    elif _UNNAMED.fullmatch(name):
        raise ConfigError("Name each of the model's inputs after its column: keras.Input(..., name=...).")
    else:
        field = source.get(name)
        column = Column(name, tensor.dtype, (field.shape or (1,)) if field else ())
    if None not in shape:
        column = replace(column, shape=shape)
    return replace(column, bounds=_id_bounds(tensor))


def _feature_column(name: str, tensor: Tensor, feature: Feature) -> Column:
    """The Input may be any that holds the feature's values: one value may also have the shape (1,)."""
    column, shape = column_of(name, feature), tuple(tensor.shape[1:])
    fits = shape == (None,) if column.ragged else None not in shape and math.prod(shape) == column.size
    if not fits or not (tensor.dtype == "string" if column.dtype == "string" else "float" in tensor.dtype):
        raise ConfigError(
            f"The Input for the {feature.kind} feature {name!r} takes {tensor.dtype}{list(shape)}, and must take "
            f"{column.dtype}{[None] if column.ragged else list(column.shape)}. streamfit.layers.inputs makes them all."
        )
    return column if column.ragged else replace(column, dtype=tensor.dtype, shape=shape)


def _full_shape(tensor: Tensor, column: Column) -> tuple[int, ...]:
    shape = tuple(tensor.shape[1:])
    if len(shape) == len(column.shape):
        return tuple(size or seen for size, seen in zip(shape, column.shape, strict=True))
    known = math.prod(size for size in shape if size)
    if shape.count(None) > 1 or not column.shape or column.size % known:
        raise InputError(f"The data does not tell the shape of input {column.name!r}. Give its Input a full one.")
    return tuple(size or column.size // known for size in shape)


def _id_bounds(tensor: Tensor) -> tuple[int, int] | None:
    """The ids that fit the input's embeddings. Any other fails the step on a CPU, and reads zeros on a GPU."""
    sizes = [layer.input_dim for layer in keras_compat.consumers(tensor) if isinstance(layer, keras.layers.Embedding)]
    return (0, min(sizes) - 1) if sizes else None


def _with_lists(bound: BoundInputs, candidates: Columns) -> BoundInputs | None:
    """The same with as many of these ragged columns as the model can take at any length, if there are any."""
    subsets = (each for size in range(len(candidates), 0, -1) for each in combinations(candidates, size))
    for names in islice(subsets, _MOST_SUBSETS):
        columns = bound.columns | {name: candidates[name] for name in names}
        if lengths := Probe(bound.model, bound.packing, columns).lengths():
            for first, *others in lengths.groups:
                columns |= {name: replace(columns[name], same_length_as=columns[first].name) for name in others}
            return replace(bound, columns=columns, lengths=lengths)
    return None


def _bind_guessed(model: keras.Model, build: Callable[[], keras.Model], source: SourceColumns) -> BoundInputs:
    failures = []
    for packing, columns in _guesses(model, source):
        try:
            bound = _called(model, packing, columns)
        except Exception as error:
            failures.append(error)
            model = build()
        else:
            if refined := _refined(bound, build, source):
                return refined
            model = build()
    failures[0].add_note(f"It was fed the columns {listing(source.features)}; `inputs` chooses others.")
    raise failures[0]


def _guesses(model: keras.Model, source: SourceColumns) -> Iterator[tuple[Packing, Columns]]:
    """Yields the forms that the inputs may have, the likeliest first. The first has no ragged column."""
    is_single = len(source.features) < 2
    if is_single:
        source.joined("features", "float32")  # refuses a source with no feature
    found = {name: Column(name, "") if name in source.declared else source.require(name) for name in source.features}
    named = {name: _as_found(field, source) for name, field in found.items()}
    with_lists = named | _list_columns(named, source)
    with_floats = {
        name: replace(each, dtype="float32") if _may_be_float(each, source) else each for name, each in named.items()
    }
    packings: list[Packing] = ["tensor"] if is_single else []
    packings += [] if isinstance(model, keras.Sequential) else ["dict"]
    for columns in (named, with_lists) if with_lists != named else (named,):
        yield from ((packing, columns) for packing in packings)
    if not is_single and (with_lists == named or not packings):
        text = all(column.dtype == "string" for column in named.values())
        yield "tensor", {"features": source.joined("features", "string" if text else "float32")}
    if with_floats != named:
        yield from ((packing, with_floats) for packing in packings)
    if not is_single:
        source.joined("features", "float32")  # says so if a vector was in the way


def _as_found(field: Column, source: SourceColumns) -> Column:
    if field.name in source.declared:
        column = column_of(field.name, source.declared[field.name])
        return replace(column, shape=column.shape or (1,))
    if field.name in source.settings.classes or (field.dtype == "int64" and not field.shape):
        dtype = "int64"
    elif field.dtype in ("string", *_NO_TENSOR):
        dtype = "string"
    else:
        dtype = "float32"
    return Column(field.name, dtype, field.shape or (1,))


def _list_columns(columns: Columns, source: SourceColumns) -> Columns:
    """The columns that hold lists, made ragged."""
    return {
        name: column if column.ragged else source.ragged(column, column.shape[1:])
        for name, column in columns.items()
        if (column.ragged if name in source.declared else not column.parts and source.require(column.name).shape)
    }


def _may_be_float(column: Column, source: SourceColumns) -> bool:
    return column.dtype == "int64" and column.name not in source.settings.classes


def _called(model: keras.Model, packing: Packing, columns: Columns) -> BoundInputs:
    """Builds the model by calling it on symbolic tensors."""
    tensors = {name: keras.KerasTensor(_batch_shape(each), each.dtype) for name, each in columns.items()}
    return BoundInputs(model, packing, columns, model(pack_inputs(model, packing, tensors)))


def _batch_shape(column: Column) -> tuple[int | None, ...]:
    return (None, None, *column.shape[1:]) if column.ragged else (None, *column.shape)


def _refined(bound: BoundInputs, build: Callable[[], keras.Model], source: SourceColumns) -> BoundInputs | None:
    """Frees a guess from what its sample happened to hold: one length of list, or only whole numbers.

    None if the guess has ragged columns that the model cannot take.
    """
    retyped = _retyped_columns(bound, source)
    widened = tuple(name for name, column in retyped.items() if column.dtype != "int64")
    wider = replace(bound, columns=bound.columns | retyped)
    listed = _with_lists(wider, _list_columns(wider.columns, source))
    # A model that picks values by their places also runs on longer vectors, but must not get them padded.
    if listed and listed.lengths and (listed.lengths.shortest == 1 or _reads_sequences(bound.model, source)):
        wider = listed
    elif any(column.ragged for column in bound.columns.values()):
        return None
    if wider.columns == bound.columns:
        return wider
    try:
        return replace(_called(build(), bound.packing, wider.columns), lengths=wider.lengths, widened=widened)
    except Exception:
        was_ragged = any(column.ragged for column in bound.columns.values())
        return None if was_ragged else _called(build(), bound.packing, bound.columns)


def _reads_sequences(model: keras.Model, source: SourceColumns) -> bool:
    kinds = (keras.layers.Conv1D, keras.layers.SeparableConv1D, keras.layers.MaxPooling1D, keras.layers.RNN)
    return bool(source.settings.max_length) or any(isinstance(layer, kinds) for layer in keras_compat.all_layers(model))


def _retyped_columns(bound: BoundInputs, source: SourceColumns) -> Columns:
    """The whole-number columns whose guessed type is not the one that the model turns them into."""
    whole = [name for name, column in bound.columns.items() if _may_be_float(column, source)]
    # A float32 holds the ids of any embedding's table, but not those that are looked up or hashed.
    kinds = (keras.layers.IntegerLookup, keras.layers.Hashing, IdEmbedding)
    takes_any_id = any(isinstance(layer, kinds) for layer in keras_compat.all_layers(bound.model))
    lists = _list_columns(bound.columns, source) if takes_any_id else {}
    rounded = [name for name, each in lists.items() if each.dtype == "float32"]
    computed = tf.as_dtype(bound.model.compute_dtype)  # Keras rounds every float input to it
    dtypes: dict[str, str] = {}

    def trace(*tensors: Tensor) -> None:
        named = dict(zip(bound.columns, tensors, strict=True))
        with keras.StatelessScope():
            bound.model(pack_inputs(bound.model, bound.packing, named))
        floats = [name for name in whole if only_becomes_float(named[name], computed)]
        dtypes.update(dict.fromkeys(floats, "float64" if computed == tf.float64 else "float32"))
        dtypes.update({name: "int64" for name in rounded if only_becomes_integer(named[name])})

    if whole or rounded:
        specs = [tf.TensorSpec(_batch_shape(each), each.dtype) for each in bound.columns.values()]
        tf.function(trace, autograph=False).get_concrete_function(*specs)
    return {name: replace(bound.columns[name], dtype=dtype) for name, dtype in dtypes.items()}
