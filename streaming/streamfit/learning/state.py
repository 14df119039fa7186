"""A model's state as safetensors, and a description that tells whether saved state fits it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import safetensors.numpy
from keras.src.random.seed_generator import global_seed_generator

from streamfit.store.deltas import ROWS

Arrays = Mapping[str, np.ndarray]
Changes = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""By a variable's id: the numbers and the values of the only rows to save."""
_MAPPING_KEYS = ("num_bins", "salt", "bin_boundaries", "num_oov_indices", "mask_token", "mask_value")


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """`weights` leaves these out, and random ops that were given no seed use the global one."""
    others = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    return [*(each for each in model.variables if id(each) not in others), global_seed_generator().state]


def save(model: keras.Model, extra: Arrays, changes: Changes) -> dict[str, bytes]:
    """The weights are a part of their own, whose hash names the model."""
    training = (
        _read("optimizer", model.optimizer.variables, changes) | _read("seed", seed_states(model), {}) | dict(extra)
    )
    return {
        "model": safetensors.numpy.save(_read("weight", model.weights, changes)),
        "training": safetensors.numpy.save(training),
    }


def load(model: keras.Model, parts: Mapping[str, bytes]) -> Arrays:
    """Returns the training part, for the sake of `save`'s extra arrays."""
    _assign("weight", model.weights, safetensors.numpy.load(parts["model"]))
    training = safetensors.numpy.load(parts["training"])
    _assign("optimizer", model.optimizer.variables, training)
    _assign("seed", seed_states(model), training)
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()  # it computes with copies of its weights
    return training


def fingerprint(model: keras.Model) -> dict[str, list[list[str]]]:
    """Lists of [name, description]. Only descriptions are compared: Keras numbers the names as it likes."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return {
        "weights": [_describe(each) for each in model.weights],
        "optimizer": [["class", type(optimizer).__name__], *map(_describe, model.optimizer.variables)],
        "random generators": [_describe(each) for each in seed_states(model)],
        "vocabularies": [[each.name, text] for each in model._flatten_layers() if (text := _mapping(each))],
    }


def _describe(variable: keras.Variable) -> list[str]:
    return [variable.path, f"{variable.dtype}{list(variable.shape)}"]


def _mapping(layer: Any) -> str | None:
    """What decides which row of an embedding a value gets. No variable holds it."""
    if not isinstance(layer, keras.layers.Hashing | keras.layers.Discretization) and not hasattr(
        layer, "get_vocabulary"
    ):
        return None
    words = [str(word) for word in layer.get_vocabulary()] if hasattr(layer, "get_vocabulary") else []
    config = layer.get_config()
    content = repr((words, [config.get(key) for key in _MAPPING_KEYS]))
    size = f" of {len(words)} entries" if words else ""
    return f"{type(layer).__name__}{size} with hash {hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _read(kind: str, variables: Sequence[keras.Variable], changes: Changes) -> dict[str, np.ndarray]:
    """Keyed by position, since paths need not be unique."""
    arrays = {}
    for index, variable in enumerate(variables):
        key = f"{kind}/{index:05}"
        if id(variable) in changes:
            arrays[key + ROWS], arrays[key] = changes[id(variable)]
        else:
            array = np.asarray(variable.value.numpy())
            arrays[key] = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
    return arrays


def _assign(kind: str, variables: Sequence[keras.Variable], arrays: Arrays) -> None:
    for index, variable in enumerate(variables):
        array = arrays[f"{kind}/{index:05}"]
        variable.value.assign(array.view(variable.value.dtype.as_numpy_dtype))
