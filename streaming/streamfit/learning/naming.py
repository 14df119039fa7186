"""Gives each layer and variable of a model its key, and records what identifies it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import keras
import numpy as np

from streamfit.layers import IdEmbedding
from streamfit.learning import keras_compat
from streamfit.learning.wiring import Places, Wiring, columns_reaching, digest, has_vocabulary
from streamfit.protocol.schema import Signature
from streamfit.store.layout import OPTIMIZER, Entry, Role, escaped, input_key

_MAPPING_KEYS = ("num_bins", "salt", "bin_boundaries", "num_oov_indices", "mask_token", "mask_value")
_AUTOMATIC_VARIABLE = re.compile(r"variable(_\d+)?|seed_generator_state")
_DEEPEST_ATTRIBUTE = 8
Location = tuple[str, int | None]
"""An attribute's path without list indexes, and a number in order if the path has any."""


class Layout:
    """The entries of a model whose variables all exist."""

    def __init__(self, model: keras.Model, signature: Signature) -> None:
        columns = [signature.columns[use.column].name for use in signature.inputs.values()]
        self._columns_reaching = cache(lambda: columns_reaching(model, signature) if len(columns) > 1 else {})
        self.entries: list[Entry] = []
        self.variables: dict[str, keras.Variable] = {}
        self.arrays: dict[str, np.ndarray] = {}
        """The state of id maps, which no variable holds."""
        self.keys: dict[int, str] = {}
        """By the id of each layer and variable."""
        self._taken: Counter[str] = Counter()
        self._roles: dict[int, Role] = {id(each): "seed" for each in seed_states(model)}
        self._roles |= {id(each): "weight" for each in model.weights}
        self._add_contents(model, "", columns)
        self._add_variable(keras_compat.global_seed_state(), "seed", "", "(global seed)", name="global seed")
        self._add_optimizer(model.optimizer)

    def _add_contents(self, layer: keras.Layer, key: str, columns: Sequence[str] = ()) -> None:
        inner = keras_compat.sublayers(layer)
        locations = _locations(layer)
        theirs = {id(variable) for each in inner for variable in each.variables}
        for variable in (*layer.weights, *layer.variables):
            if id(variable) in self._roles and id(variable) not in theirs:
                name = "" if _AUTOMATIC_VARIABLE.fullmatch(variable.name) else variable.name
                step, traits = _place(name, variable.name, locations.get(id(variable), ("variables", 0)))
                self._add_variable(variable, self._roles[id(variable)], key, step, **traits)
        if isinstance(layer, IdEmbedding):
            for name, array in (("ids", layer.map.entries), ("counters", layer.map.counters)):
                self.arrays[step := self._key(key, f"({name})")] = array
                self.entries.append(Entry(key=step, role="weight", holds=type_and_shape(array), name=name))
        if has_vocabulary(layer):
            step = self._key(key, "(vocabulary)")
            self.entries.append(Entry(key=step, role="vocabulary", holds=vocabulary_hash(layer), name="vocabulary"))
        wiring = Wiring(layer, columns)
        children = [(each, self._identify(each, wiring, locations)) for each in inner if self._is_new_state(each)]
        self.keys |= {id(each): self._key(key, step) for each, (step, _) in children}
        for each, (_, traits) in children:
            places = wiring.feeds[id(each)]
            if not (places or traits["name"]) and locations.get(id(each), ("", 0))[1] is not None:
                # A place in a list says little, so its columns are noted as a check.
                reaching = [self._columns_reaching().get(id(weight), ()) for weight in each.weights]
                places = [frozenset().union(*reaching)] if any(reaching) else []
            traits |= {"feeds": self._feeds(places), "config": wiring.config(each)}
            self.entries.append(Entry(key=self.keys[id(each)], role="layer", holds=type(each).__name__, **traits))
            self._add_contents(each, self.keys[id(each)])
        for number, places in enumerate(wiring.outputs, 1):
            name = f"output {number}"
            self.entries.append(
                Entry(key=self._key(key, f"({name})"), role="output", name=name, feeds=self._feeds(places))
            )

    def _is_new_state(self, layer: keras.Layer) -> bool:
        has_state = layer.variables or any(map(has_vocabulary, keras_compat.all_layers(layer)))
        return bool(has_state) and id(layer) not in self.keys

    def _identify(
        self, layer: keras.Layer, wiring: Wiring, locations: Mapping[int, Location]
    ) -> tuple[str, dict[str, Any]]:
        """Returns the last step of the layer's key, and the fields of its entry that say which layer it is."""
        name = layer.name if keras_compat.is_named(layer) else ""
        if not wiring.feeds[id(layer)]:
            return _place(name, layer.name, locations.get(id(layer), ("layers", 0)))
        inputs = wiring.inputs[id(layer)]
        unnamed = escaped(type(layer).__name__) + (f"({escaped(*inputs)})" if len(inputs) == 1 else "")
        return escaped(name) or unnamed, {"name": name, "automatic_name": "" if name else layer.name}

    def _feeds(self, places: Places) -> tuple[tuple[str, ...], ...]:
        return tuple(
            tuple(sorted(input_key(each) if isinstance(each, str) else self.keys[each] for each in place))
            for place in places
        )

    def _add_optimizer(self, optimizer: keras.Optimizer) -> None:
        inner = inner_optimizer(optimizer)
        self.entries.append(Entry(key=OPTIMIZER, role="layer", holds=type(inner).__name__, name="optimizer"))
        slots = {
            id(slot): (weight, name) for each in (optimizer, inner) for slot, weight, name in optimizer_slots(each)
        }
        for variable in optimizer.variables:
            weight, name = slots.get(id(variable), (None, variable.name))
            if id(weight) in self.keys:
                self._add_variable(variable, "optimizer", self.keys[id(weight)], escaped(name), attribute=name)
            elif len(variable.shape):  # it may belong to any weight, so its place in the list is no guide
                self._add_variable(variable, "optimizer", OPTIMIZER, "slot", automatic_name=name)
            else:
                name = "variable" if _AUTOMATIC_VARIABLE.fullmatch(name) else name
                self._add_variable(variable, "optimizer", OPTIMIZER, escaped(name), attribute=name)

    def _add_variable(self, variable: keras.Variable, role: Role, parent: str, step: str, **traits: Any) -> None:
        if id(variable) not in self.keys:
            key = self.keys[id(variable)] = self._key(parent, step)
            self.variables[key] = variable
            self.entries.append(Entry(key=key, role=role, holds=type_and_shape(variable), **traits))

    def _key(self, parent: str, step: str) -> str:
        return numbered(f"{parent}/{step}" if parent else step, self._taken)


def numbered(key: str, taken: Counter[str]) -> str:
    """The key, with a number after it from its second use on."""
    taken[key] += 1
    return key if taken[key] == 1 else f"{key}#{taken[key]}"


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The states of the model's random generators, which `weights` leaves out, and that of Keras's global one."""
    others = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    return [*(each for each in model.variables if id(each) not in others), keras_compat.global_seed_state()]


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer within one that scales the loss, or else the same."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def type_and_shape(variable: keras.Variable | np.ndarray) -> str:
    return f"{variable.dtype}{list(variable.shape)}"


def vocabulary_hash(layer: keras.Layer) -> str:
    """Describes what decides which row of an embedding a value gets. No variable holds that."""
    words = [str(word) for word in layer.get_vocabulary()] if hasattr(layer, "get_vocabulary") else []
    config = layer.get_config()
    size = f" of {len(words)} entries" if words else ""
    return f"{type(layer).__name__}{size} with hash {digest((words, [config.get(key) for key in _MAPPING_KEYS]), 12)}"


def _place(name: str, keras_name: str, location: Location) -> tuple[str, dict[str, Any]]:
    attribute, index = location
    step = escaped(name or (attribute if index is None else f"{attribute}.{index}"))
    return step, {
        "name": name,
        "automatic_name": "" if name else keras_name,
        "attribute": attribute,
        "index": index or 0,
    }


def _locations(layer: keras.Layer) -> dict[int, Location]:
    """Where the layer keeps each object, by its id. An attribute of its own beats a list that also has it."""
    found: dict[int, list[Location]] = {}
    counts: Counter[str] = Counter()

    def visit(value: object, path: str, is_listed: bool, depth: int) -> None:
        if isinstance(value, keras.Layer | keras.Variable | keras.random.SeedGenerator):
            held = value.state if isinstance(value, keras.random.SeedGenerator) else value
            found.setdefault(id(held), []).append((path, counts[path] if is_listed else None))
            counts[path] += 1
        elif isinstance(value, Mapping) and depth:
            for key, each in value.items():
                is_plain = isinstance(key, str | int | tuple)
                visit(each, f"{path}.{key}" if is_plain else path, is_listed or not is_plain, depth - 1)
        elif isinstance(value, list | tuple) and depth:
            for each in value:
                visit(each, path, True, depth - 1)

    for name, value in keras_compat.attributes(layer).items():
        visit(value, name, False, _DEEPEST_ATTRIBUTE)
    return {
        held: min(paths, key=lambda each: (each[1] is not None, each[0].startswith("_"), len(each[0]), each[0]))
        for held, paths in found.items()
    }


def optimizer_slots(optimizer: keras.Optimizer) -> Iterator[tuple[keras.Variable, keras.Variable, str]]:
    """Each slot with its weight and its name. A later answer for a slot beats an earlier one.

    Keras names most slots after their weight's path, which need not be unique, and keeps most in a list by weight.
    """
    weights = keras_compat.optimized_weights(optimizer)
    prefixes = [f"{weight.path.replace('/', '_')}_" for weight in weights]
    counts = Counter(prefixes)
    by_prefix = {prefix: weight for prefix, weight in zip(prefixes, weights, strict=True) if counts[prefix] == 1}
    for slot in optimizer.variables:
        for end in range(len(slot.name)):
            if slot.name[:end] in by_prefix:
                yield slot, by_prefix[slot.name[:end]], slot.name[end:]
    listed = {attribute: value for attribute, value in vars(optimizer).items() if isinstance(value, list)}
    for attribute, slots in listed.items():
        if len(slots) == len(weights) and not any(each is optimizer.variables[0] for each in slots):
            for slot, weight, prefix in zip(slots, weights, prefixes, strict=True):
                if isinstance(slot, keras.Variable) and slot is not weight:
                    yield (
                        slot,
                        weight,
                        slot.name[len(prefix) :] if slot.name.startswith(prefix) else attribute.strip("_"),
                    )
