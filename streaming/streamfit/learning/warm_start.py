"""Gives the builder's model the weights of a `.keras` file.

If they fit, the file's own model is never rebuilt, so its custom classes and its `Lambda` layers are no obstacle.
"""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from streamfit.layers.base import Configured
from streamfit.learning import keras_compat
from streamfit.learning.migration.keras_files import state_in
from streamfit.learning.state import Arrays
from streamfit.learning.wiring import Wiring
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.schema import Signature
from streamfit.store.fingerprint import indented
from streamfit.store.manifest import ModelRecord
from streamfit_connectors.records.names import listing

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_BUCKET_KEYS = {"Hashing": ("num_bins", "salt", "mask_value"), "Discretization": ("bin_boundaries",)}


class MisfitError(ConfigError):
    """The file is whole, and its weights are not those of the builder's model."""


def warm_start(
    model: keras.Model, signature: Signature, given: Path, migrate: Callable[[ModelRecord, Arrays], MigrationPlan]
) -> MigrationPlan | None:
    """Loads the file's weights, or else migrates what matches of them and returns that plan."""
    try:
        load_weights(model, given)
    except MisfitError as misfit:
        try:
            saved = state_in(given, model, signature)
        except Exception as error:
            reason = str(error).strip().splitlines()[-1][:300]
            raise ConfigError(
                f"{misfit}\nTo take what matches, Keras must rebuild its model, and cannot: {reason}"
            ) from None
        plan = migrate(*saved)
        if all(each.fate in ("new", "dropped") for each in plan.tensors):
            raise ConfigError(f"{misfit}\nNothing of it matches.") from None
        return plan
    return None


def load_weights(model: keras.Model, given: Path) -> None:
    """Loads the file's weights if they fit. The optimizer starts afresh, whatever the file holds."""
    with tempfile.TemporaryDirectory(dir=given.parent) as scratch:
        built = Path(scratch, "built.weights.h5")
        try:
            with zipfile.ZipFile(given) as archive, archive.open("model.weights.h5") as weights:
                shapes = _shapes(weights)
                mappings = list(_other_mappings(archive, model))
                config = json.loads(archive.read("config.json"))
                moved = [*_moved_layers(config, model), *_other_features(config, model)]
        except (zipfile.BadZipFile, KeyError, OSError, ValueError) as error:
            raise ConfigError(f"The `warm_start` file is not a whole Keras 3 model file: {error}") from None
        keras_compat.save_weights(model, built)
        # Keras alone would pass over layers that only the file has.
        if lines := [*_other_shapes(shapes, _shapes(built)), *mappings, *moved]:
            raise MisfitError(f"The `warm_start` file does not fit the builder's model:{indented(lines)}")
        keras_compat.load_weights(model, given)


def _shapes(file: Any) -> dict[str, list[int]]:
    """The weights' shapes by Keras's own paths, which follow the model's structure rather than its layers' names."""
    shapes = {}

    def note(path: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and "optimizer" not in path.split("/"):
            shapes[path] = list(item.shape)

    with h5py.File(file, "r") as store:
        store.visititems(note)
    return shapes


def _other_shapes(given: dict[str, list[int]], built: dict[str, list[int]]) -> Iterator[str]:
    for path in built | given:
        if given.get(path) != built.get(path):
            layer, _, index = path.removeprefix("layers/").rpartition("vars/")
            yield (
                f"weight {index} of {layer.rstrip('/') or 'the model'}: "
                f"{given.get(path, 'absent')} in the file, {built.get(path, 'absent')} in the builder's model"
            )


def _moved_layers(file: dict[str, Any], model: keras.Model) -> Iterator[str]:
    """Keras pairs layers of one class by their order. This finds those whose name or inputs show another pairing."""
    listed = (
        file["config"].get("layers", []) if file["class_name"] in ("Functional", "Sequential", "OnlineModel") else []
    )
    layers = {each.get("name") or each["config"]["name"]: each for each in listed}
    inputs = keras.tree.flatten(keras_compat.input_structure(model))
    wiring = Wiring(model, [each.name for each in inputs if each is not None])
    for kind in sorted({type(each).__name__ for each in model.layers if each.weights}):
        theirs = [name for name, each in layers.items() if each["class_name"] == kind]
        sources = [_inputs_reaching(name, layers) for name in theirs]
        ours = [each for each in model.layers if type(each).__name__ == kind]
        for layer, name, reaching in zip(ours, theirs, sources, strict=False):
            if keras_compat.is_named(layer) and layer.name != name and layer.name in theirs:
                yield f"{layer.name}: has another place among the layers, and would get the weights of {name}"
            elif (own := wiring.inputs[id(layer)]) != reaching and own in sources:
                now, was = (", ".join(sorted(each)) for each in (own, reaching))
                yield f"{layer.name}: reads {now}, and would get weights for {was}"


def _other_features(file: dict[str, Any], model: keras.Model) -> Iterator[str]:
    """Our layers' weights go by the order of their features and labels, which for a new job is the source's."""

    def meanings(configs: Iterable[dict[str, Any]]) -> list[str]:
        groups = [each["features"] for each in configs if isinstance(each.get("features"), dict)]
        features = [f"{name} ({each['kind']})" for group in groups for name, each in group["features"].items()]
        labels = [
            f"{name} ({', '.join(each.get('classes') or [each['task']])})"
            for group in groups
            for name, each in group["labels"].items()
        ]
        return list(dict.fromkeys([*features, *labels]))

    theirs = meanings(each["config"] for each in file["config"].get("layers", []))
    ours = meanings(each.get_config() for each in model.layers if isinstance(each, Configured))
    if theirs and ours and theirs != ours:
        yield f"the file has {listing(theirs)}; the job has {listing(ours)}. `inputs` and `label` set their order"


def _inputs_reaching(name: str, layers: dict[str, Any]) -> set[str]:
    reached, pending = {name}, [layers[name].get("inbound_nodes")]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict) and "keras_history" not in node:
            pending += node.values()
        elif isinstance(node, dict) and (source := node["keras_history"][0]) not in reached:
            reached.add(source)
            pending.append(layers[source].get("inbound_nodes"))
    return {each for each in reached if layers[each]["class_name"] == "InputLayer"} or {name}


def _other_mappings(archive: zipfile.ZipFile, model: keras.Model) -> Iterator[str]:
    """Describes the vocabularies and buckets that differ. With those, embeddings would go to the wrong values."""
    layers = keras_compat.all_layers(model)
    vocabularies = [
        [str(word) for word in layer.get_vocabulary(include_special_tokens=special)]
        for layer in layers
        if hasattr(layer, "get_vocabulary")
        for special in (False, True)
    ]
    for name in archive.namelist():
        if name.endswith("/vocabulary.txt") and archive.read(name).decode() not in map("\n".join, vocabularies):
            yield f"{name.split('/')[-2]}: the file has another vocabulary"
    for kind, config in _layer_configs(json.loads(archive.read("config.json"))):
        words = _plain(config.get("vocabulary"))
        if kind in _LOOKUPS and isinstance(words, list) and [str(word) for word in words] not in vocabularies:
            yield f"{config['name']}: the file has another vocabulary"
        if keys := _BUCKET_KEYS.get(kind):
            ours = [each.get_config() for each in layers if isinstance(each, getattr(keras.layers, kind))]
            if not any(all(_plain(each.get(key)) == _plain(config.get(key)) for key in keys) for each in ours):
                yield f"{config['name']}: the file has other buckets ({', '.join(keys)})"


def _layer_configs(node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, dict) and node.get("module") == "keras.layers":
        yield node["class_name"], node["config"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _layer_configs(child)


def _plain(value: Any) -> Any:
    """Keras writes a tuple or an array as a record."""
    if isinstance(value, dict):
        return value["config"]["value"]
    return list(value) if isinstance(value, tuple) else value.tolist() if hasattr(value, "tolist") else value
