"""Reads a `.keras` file as a saved state, so that a model can take what matches of it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from streamfit.learning import keras_compat
from streamfit.learning.migration.axes import KEY
from streamfit.learning.state import ModelState
from streamfit.protocol.schema import Signature, TensorBinding
from streamfit.store.layout import OPTIMIZER
from streamfit.store.manifest import ModelRecord
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column


def state_in(file: Path, built: keras.Model, signature: Signature) -> tuple[ModelRecord, dict[str, np.ndarray]]:
    """Rebuilds the file's model in Keras's safe mode. Any class of its own must be one that `built` has too."""
    classes = {type(each).__name__: type(each) for each in keras_compat.all_layers(built)}
    custom = {name: kind for name, kind in classes.items() if not kind.__module__.startswith("keras.")}
    session = keras_compat.session()
    try:
        keras.utils.clear_session(free_memory=False)
        model = keras.saving.load_model(file, custom_objects=custom, compile=False)
        model.optimizer = keras.optimizers.SGD()
        for layer in keras_compat.all_layers(model):
            keras_compat.forget_automatic_name(layer)
        state = ModelState(model, _signature(model, signature), {})
        arrays = state.freeze({})["model"] | {KEY: state.stored_axes}
    finally:
        keras_compat.resume_session(session)
    layout = [each for each in state.record.layout if each.role not in ("optimizer", "seed")]
    layout = [each.model_copy(update={"holds": ""}) if each.key == OPTIMIZER else each for each in layout]
    return state.record.model_copy(update={"layout": tuple(layout), "fields": {}, "fingerprint": {}}), arrays


def _signature(model: keras.Model, built: Signature) -> Signature:
    """The file's inputs, under the names of the job's columns where those can be told."""
    if (structure := keras_compat.input_structure(model)) is None:
        return replace(built, labels={}, outputs=())
    known = {built.columns[each.column].name: built.columns[each.column] for each in built.inputs.values()}
    columns: list[Column] = []
    inputs = {}
    tensors = keras.tree.flatten_with_path(structure)
    for path, tensor in tensors:
        name = path[-1] if path and isinstance(path[-1], str) else tensor.name
        name = next(iter(known)) if len(tensors) == len(known) == 1 else find_column(name, known) or name
        shape, like = tuple(size or 1 for size in tensor.shape[1:]), known.get(name) or Column(name, tensor.dtype)
        is_ragged = None in tensor.shape[1:2]
        parts = like.parts[: shape[-1]] if shape and shape[-1] <= len(like.parts) else ()
        inputs[name] = TensorBinding(len(columns), tensor.dtype, tuple(tensor.shape[1:]))
        columns.append(Column(name, tensor.dtype, shape, parts, classes=like.classes, ragged=is_ragged))
    outputs = keras.tree.flatten_with_path(keras_compat.output_structure(model))
    names = [
        path[-1] if path and isinstance(path[-1], str) else own
        for (path, _), own in zip(outputs, model.output_names if hasattr(model, "output_names") else [""], strict=True)
    ]
    return Signature(tuple(columns), inputs, "declared", {}, None, outputs=tuple(names), min_length=built.min_length)
