"""A model's state as named arrays, and the record that says what they belong to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import zip_longest

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import IdEmbedding
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.migration import axes
from streamfit.learning.migration.anatomy import Anatomy
from streamfit.learning.migration.carrying import Carrying
from streamfit.learning.naming import Layout, inner_optimizer, seed_states, type_and_shape, vocabulary_hash
from streamfit.learning.roles import column_roles
from streamfit.learning.wiring import has_vocabulary
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.features import Features
from streamfit.protocol.migration import MigrationPlan, TensorPlan
from streamfit.protocol.schema import Fields, Signature
from streamfit.store import fingerprint
from streamfit.store.deltas import ROWS
from streamfit.store.manifest import ModelRecord
from streamfit.store.matching import match

Arrays = Mapping[str, np.ndarray]

_UNRECORDED = (
    "An earlier release wrote this commit, and did not record what each weight's rows stand for. Run `streamfit "
    "migrate` once with the unchanged model, or train a batch with it, and then make the change."
)


class ModelState:
    """The weights, optimizer slots and random state of a model whose variables all exist."""

    def __init__(
        self, model: keras.Model, signature: Signature, fields: Fields, features: Features | None = None
    ) -> None:
        self._model, self._signature = model, signature
        layout = Layout(model, signature)
        self.variables, self._arrays, self._keys = layout.variables, layout.arrays, layout.keys
        self.record = ModelRecord(
            fields=fields,
            features=None if features is None else features.to_json(),
            fingerprint=column_roles(model, signature),
            layout=tuple(layout.entries),
        )

    @cached_property
    def stored_axes(self) -> np.ndarray:
        """What a later migration must know of this model."""
        return Anatomy(self._model, self._signature, self._keys).axes.to_array()

    def freeze(self, rows: Mapping[int, Tensor]) -> dict[str, dict[str, np.ndarray]]:
        """Returns each part's arrays, which later steps leave alone. `rows` limits some of them, by their ids.

        The weights are a part of their own, whose hash names the model.
        """
        parts: dict[str, dict[str, np.ndarray]] = {"model": {}, "training": {}}
        for entry in (each for each in self.record.layout if each.key in self.variables):
            variable, part = self.variables[entry.key], parts["model" if entry.role == "weight" else "training"]
            if id(variable) in rows:
                part[entry.key + ROWS], value = (
                    rows[id(variable)].numpy(),
                    tf.gather(variable.value, rows[id(variable)]),
                )
            else:
                value = variable.value.read_value()  # TensorFlow copies it now, or else before its next change
            part[entry.key] = np.asarray(
                memoryview(tf.bitcast(value, tf.uint16) if value.dtype == tf.bfloat16 else value)
            )
        for key, array in self._arrays.items():
            chosen = rows.get(id(array))
            parts["model"] |= {key: array.copy()} if chosen is None else {key: array[chosen], key + ROWS: chosen}
        return parts

    def load(self, saved: ModelRecord, arrays: Arrays) -> bool:
        """Assigns every variable, or raises ConfigError. Returns whether all were saved under their present keys."""
        keys: dict[str, str] = {}
        if saved.layout:
            keys = match(saved, self.record)
            sources = [(keys[key], variable) for key, variable in self.variables.items()]
        else:
            sources = self._by_position(saved)
        for key, variable in sources:
            variable.value.assign(arrays[key].view(variable.value.dtype.as_numpy_dtype))
        for key, array in self._arrays.items():
            array[:] = arrays[keys[key]]
        self._refresh()
        same_variables = all(self.variables.get(key) is variable for key, variable in sources)
        return same_variables and all(keys[key] == key for key in self._arrays)

    def migrate(self, saved: ModelRecord, arrays: Arrays) -> MigrationPlan:
        """Takes what matches of a state that need not fit. The model must hold the builder's values."""
        try:
            fingerprint.refuse_changes(["its features or labels"] * (_meanings(saved) != _meanings(self.record)))
            self.load(saved, arrays)
        except ConfigError as error:
            if not saved.layout or axes.KEY not in arrays:
                raise ConfigError(f"{str(error).removesuffix(fingerprint.MIGRATE)}{_UNRECORDED}") from None
        else:
            is_old = axes.KEY not in arrays
            kept = TensorPlan("everything", "kept", "and recorded for later migrations" * is_old)
            return MigrationPlan([kept], is_needed=is_old)
        anatomy = Anatomy(self._model, self._signature, self._keys)
        plan = Carrying(self._model, self.record, self.variables, anatomy, saved, arrays).run()
        self._refresh()
        return plan

    def _refresh(self) -> None:
        for layer in keras_compat.all_layers(self._model):
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                layer.finalize_state()  # it computes with copies of its weights
            elif isinstance(layer, IdEmbedding):
                layer.map.reindex()

    def _by_position(self, saved: ModelRecord) -> list[tuple[str, keras.Variable]]:
        """For formats 1 and 2, which number the variables in Keras's order and list them in the fingerprint."""
        model = self._model
        groups = {"weight": model.weights, "optimizer": model.optimizer.variables, "seed": seed_states(model)}
        fingerprint.refuse_changes([f"{key}: was absent" for key in self._arrays])
        weights, slots, seeds = ([[each.path, type_and_shape(each)] for each in group] for group in groups.values())
        layers = keras_compat.all_layers(model)
        built = {
            "weights": weights,
            "optimizer": [["class", type(inner_optimizer(model.optimizer)).__name__], *slots],
            "random generators": seeds,
            "vocabularies": [[each.name, vocabulary_hash(each)] for each in layers if has_vocabulary(each)],
        }
        fingerprint.refuse_changes(list(_changes_by_position(saved.fingerprint, built)))
        fingerprint.require_same_columns(saved.fingerprint, self.record.fingerprint, saved.fields)
        named = {id(weight) for each in layers[1:] if keras_compat.is_named(each) for weight in each.weights}
        paths = [path for path, _ in saved.fingerprint.get("weights", [])]
        fingerprint.refuse_changes(
            [
                f"{weight.path} has taken the place of {path}, and this older checkpoint goes by places"
                for path, weight in zip(paths, model.weights, strict=False)
                if id(weight) in named and weight.path != path and weight.path in paths
            ]
        )
        return [(f"{kind}/{index:05}", each) for kind, group in groups.items() for index, each in enumerate(group)]


def _meanings(record: ModelRecord) -> object:
    """What the features are, without the settings that may change from one run to the next."""
    if not record.features:
        return None
    features = Features(**record.features)
    labels = [(name, each.task, each.size) for name, each in features.labels.items()]
    return [(name, each.kind, each.share, each.size) for name, each in features.items()], labels


def _changes_by_position(saved: fingerprint.Fingerprint, built: fingerprint.Fingerprint) -> Iterator[str]:
    """Compares descriptions and not names, which Keras numbers as it likes. An early checkpoint lacks some groups."""
    for group in (group for group in built if group in saved):
        for old, new in zip_longest(saved[group], built[group], fillvalue=list[str]()):
            if old[1:] != new[1:]:
                was, now = (entry[1] if entry else "absent" for entry in (old, new))
                yield f"{group}, {(new or old)[0]}: was {was}, is now {now}"
