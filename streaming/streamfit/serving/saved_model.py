"""Writes a model as a SavedModel, whatever its inputs and outputs are called."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from streamfit.learning import keras_compat
from streamfit.learning.masking import pad_steps
from streamfit.learning.packing import pack_inputs, padded_length
from streamfit.protocol.schema import FLOAT_ENDPOINT, Serving, Signature

_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*(?<!/)")


def write_saved_model(model: keras.Model, signature: Signature, out: Path) -> Serving:
    """Returns what the serving signature calls each input and output."""
    names = serving_names(signature.inputs)
    specs = {name: tf.TensorSpec((None, *use.shape), use.dtype, names[name]) for name, use in signature.inputs.items()}
    order = keras.tree.flatten(pack_inputs(model, signature.packing, {name: name for name in specs}))
    output_names: list[str] = []

    def serve(inputs: Any) -> Any:
        given = dict(zip(order, keras.tree.flatten(inputs), strict=True))
        given |= {name: tf.cast(given[name], specs[name].dtype) for name in signature.widened}
        tensors = {name: given[name] for name in signature.inputs}
        for name, use in signature.inputs.items():
            if signature.columns[use.column].ragged:
                steps = tf.shape(given[name])[1]
                tensors[name] = pad_steps(given[name], tf.maximum(steps, padded_length(signature, use, steps)))
        x = pack_inputs(model, signature.packing, tensors)
        outputs = keras_compat.predict(model, x, training=False)
        flat = keras.tree.flatten(outputs)
        for index, follows in enumerate(signature.followed):
            if follows:
                flat[index] = flat[index][:, : tf.shape(given[follows])[1]]
        if any(len(path) > 1 for path, _ in keras.tree.flatten_with_path(outputs)):
            output_names[:] = signature.outputs  # a signature cannot nest its outputs
            return dict(zip(output_names, flat, strict=True))
        output_names[:] = _flat_output_names(outputs)
        return keras.tree.pack_sequence_as(outputs, flat)

    archive = keras.export.ExportArchive()
    archive.track(model)
    whole = {name: tf.TensorSpec(specs[name].shape, tf.int64, names[name]) for name in signature.widened}
    archive.add_endpoint("serve", serve, input_signature=[pack_inputs(model, signature.packing, specs | whole)])
    if whole:
        archive.add_endpoint(FLOAT_ENDPOINT, serve, input_signature=[pack_inputs(model, signature.packing, specs)])
    archive.write_out(str(out), verbose=False)
    return Serving({names[name]: name for name in names}, dict(zip(output_names, signature.outputs, strict=True)))


def _flat_output_names(outputs: Any) -> list[str]:
    """What TensorFlow calls outputs that are not nested, in their flattened order."""
    if isinstance(outputs, Mapping):
        return [path[0] for path, _ in keras.tree.flatten_with_path(outputs)]
    numbered = [f"output_{index}" for index in range(len(keras.tree.flatten(outputs)))]
    return list(getattr(outputs, "_fields", numbered))


def serving_names(names: Iterable[str]) -> dict[str, str]:
    """A name that TensorFlow accepts for each input: its own if possible, or else one made of its ASCII letters."""
    wanted = sorted(names, key=lambda name: (not name.isidentifier(), name))
    chosen: dict[str, str] = {}
    taken: set[str] = set()

    def claim(name: str, spelling: str) -> bool:
        # TensorFlow ignores case, and also makes a Python parameter of each name.
        parameter = re.sub(r"\W", "_", spelling if spelling[:1].isalpha() else f"arg_{spelling}")
        is_reserved = keyword.iskeyword(parameter) or parameter == "self"
        if is_reserved or parameter.lower() in taken or not _VALID_NAME.fullmatch(spelling):
            return False
        taken.add(parameter.lower())
        chosen[name] = spelling
        return True

    for name in [name for name in wanted if not claim(name, name)]:
        stem = "_".join(re.findall("[A-Za-z0-9]+", name)) or "input"
        next(number for number in count(1) if claim(name, stem if number == 1 else f"{stem}_{number}"))
    return chosen
