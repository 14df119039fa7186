"""Gives a model that has not trained whatever matches of a saved state, and says what became of each tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import IdEmbedding, Ids
from streamfit.layers.id_map import FIRST_ROW
from streamfit.learning import keras_compat
from streamfit.learning.migration.alignment import Aligner, Alignment, carried
from streamfit.learning.migration.anatomy import Anatomy
from streamfit.learning.migration.axes import Axes, Axis
from streamfit.learning.migration.growth import Growth
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.migration import Fate, MigrationPlan, TensorPlan
from streamfit.store.layout import OPTIMIZER, Entry
from streamfit.store.loose_matching import LoosePairing
from streamfit.store.manifest import ModelRecord


class Carrying:
    """One migration of one model. `variables` are the new model's, by their keys."""

    def __init__(
        self,
        model: keras.Model,
        record: ModelRecord,
        variables: Mapping[str, keras.Variable],
        anatomy: Anatomy,
        saved: ModelRecord,
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        axes = Axes.stored_in(arrays)
        self._model, self._variables, self._anatomy = model, variables, anatomy
        self._arrays, self._saved_axes = arrays, axes
        self._pairing = LoosePairing(
            saved, record, (axes.outputs, anatomy.axes.outputs), (axes.only_input, anatomy.axes.only_input)
        )
        self._old, self._new = self._pairing.saved, self._pairing.built
        self._pairs = {key: old for key, old in self._pairing.pairs.items() if self._has_same_rank(key, old)}
        self._aligner = Aligner(axes, anatomy.axes, self._pairs)
        self._aligned: dict[str, list[Alignment]] = {}
        self._cautions: list[str] = []

    def run(self) -> MigrationPlan:
        for key in (key for key in self._variables if key in self._pairs and self._new.entries[key].role == "weight"):
            self._aligned[key] = list(self._alignments(key))
        for layer in (each for each in keras_compat.all_layers(self._model) if isinstance(each, IdEmbedding)):
            self._carry_ids(layer)
        growth = self._anatomy.trace and Growth(
            self._anatomy, self._saved_axes, self._aligner, self._aligned, self._pairs
        )
        if growth:
            growth.bridge(self._read)
        for key, variable in self._variables.items():
            if (places := self._places(key)) is not None:
                values = carried(variable.numpy(), self._read(self._pairs[key]), places)
                variable.value.assign(np.asarray(values).astype(variable.value.dtype.as_numpy_dtype, copy=False))
        if growth:
            growth.settle()
            self._cautions += [f"{self._new.label(key)}: {text}" for key, text in growth.cautions]
        tensors = [*self._kept_or_new(growth.passing if growth else set()), *self._dropped(), self._optimizer()]
        if not growth and any(each.fate != "kept" for each in tensors[:-1]):
            self._cautions.append(
                "the model cannot be called on a made-up row, so its new parts keep their first values"
            )
        for layer in (each.layer for each in self._anatomy.uses if isinstance(each.layer, Ids)):
            known = self._saved_axes.fields.get(
                self._pairs.get(self._anatomy.keys.get(id(layer), ""), ""), layer.field_names
            )
            new = (name for field, name in enumerate(layer.field_names) if name not in known and layer.is_shared(field))
            self._cautions += [f"{name}: it shares ids that have vectors already" for name in new]
        return MigrationPlan(tensors, list(dict.fromkeys(self._cautions)))

    def _has_same_rank(self, key: str, old: str) -> bool:
        is_variable = key in self._variables and old in self._old.entries
        return not is_variable or len(self._variables[key].shape) == len(self._old.entries[old].shape)

    def _read(self, key: str) -> np.ndarray:
        return self._arrays[key].view(tf.as_dtype(self._old.entries[key].holds.partition("[")[0]).as_numpy_dtype)

    def _alignments(self, key: str) -> Iterator[Alignment]:
        old_shape, shape = self._old.entries[self._pairs[key]].shape, tuple(self._variables[key].shape)
        unnamed = [Axis()] * len(shape)
        sides = self._saved_axes.weights.get(self._pairs[key], unnamed), self._anatomy.axes.weights.get(key, unnamed)
        is_table = self._new.entries[self._new.entries[key].parent].holds == "Embedding" if "/" in key else False
        for place, (old, new) in enumerate(zip(*sides, strict=True)):
            alignment = self._aligner.align(old, new, old_shape[place], shape[place])
            alignment.is_guessed &= not (is_table and place == 0)  # a row's number is its id
            yield alignment

    def _carry_ids(self, layer: IdEmbedding) -> None:
        own, table = (self._anatomy.keys[id(each)] for each in (layer, layer.table.embeddings))
        if table in self._aligned and (old := self._pairs.get(own)):
            rows = self._old.entries[self._pairs[table]].shape[0]
            entries, counters = (self._arrays[f"{old}/({name})"] for name in ("ids", "counters"))
            earlier = layer.map.adopt(entries, counters, rows - FIRST_ROW)
            self._aligned[table][0] = Alignment.of(earlier, entries[:rows, 1] > 0)

    def _places(self, key: str) -> list[np.ndarray] | None:
        """For each axis, where each place's value is in the saved tensor. None if the variable stays as it is."""
        if key not in self._pairs:
            return None
        entry, old = self._new.entries[key], self._old.entries[self._pairs[key]]
        if entry.role == "weight":
            return [each.earlier for each in self._aligned[key]]
        if entry.role == "optimizer" and OPTIMIZER not in self._pairs:
            return None
        if aligned := self._aligned.get(entry.parent):
            if (entry.shape, old.shape) == (self._new.entries[entry.parent].shape, self._old.entries[old.parent].shape):
                return [np.where(each.is_copy, -1, each.earlier) for each in aligned]
            if self._fate(entry.parent)[0] != "kept":
                return None
        elif entry.parent in self._variables:  # its weight was not carried
            return None
        return [np.arange(size) for size in entry.shape] if entry.holds == old.holds else None

    def _fate(self, key: str) -> tuple[Fate, str]:
        aligned, old, new = self._aligned[key], self._old.entries[self._pairs[key]], self._new.entries[key]
        shapes = f"{list(old.shape)} to {list(new.shape)}" if old.shape != new.shape else str(list(new.shape))
        if any(each.new.all() and len(each.lost) for each in aligned):
            return "new", f"{shapes}, as nothing that it held applies any more"
        if lost := sum(len(each.lost) for each in aligned):
            return "changed", f"{shapes}, losing {lost:,} of its rows or columns"
        if any(each.new.any() or each.is_copy.any() for each in aligned):
            return "grown", shapes
        is_moved = any((np.diff(each.earlier) < 0).any() for each in aligned)
        return "kept", shapes + ", in another order" * is_moved

    def _kept_or_new(self, passing: set[str]) -> Iterator[TensorPlan]:
        for key, entry in self._new.entries.items():
            name = self._new.label(key)
            if entry.role == "vocabulary":
                yield self._vocabulary(entry)
            elif entry.role != "weight" or key not in self._variables:
                continue
            elif key not in self._aligned:
                yield TensorPlan(name, "new", str(list(entry.shape)) + ", set to pass its input on" * (key in passing))
            else:
                fate, detail = self._fate(key)
                if fate in ("new", "changed"):
                    self._cautions.append(f"{name}: {detail}")
                elif any(each.is_guessed for each in self._aligned[key]):
                    self._cautions.append(f"{name}: what its places stand for is not known, so they were kept in order")
                yield TensorPlan(name, fate, detail + self._freezing(key))

    def _freezing(self, key: str) -> str:
        if OPTIMIZER not in self._pairs:
            return ""
        was, now = (
            any(each.parent == parent for each in side.entries.values())
            for side, parent in ((self._old, self._pairs[key]), (self._new, key))
        )
        return "" if was == now else ", frozen, so its slots are dropped" if was else ", unfrozen, with new slots"

    def _vocabulary(self, entry: Entry) -> TensorPlan:
        name, old = self._new.label(entry.key), self._old.entries.get(self._pairs.get(entry.key, ""))
        if old is None or old.holds == entry.holds:
            return TensorPlan(name, "kept" if old else "new")
        rows, is_exact = self._aligner.rows_of(entry.parent)
        axes = [axis for each in self._anatomy.axes.weights.values() for axis in each]
        sources = {name[0] for axis in axes for names in axis.names or () for name in names}
        is_followed = entry.parent in {*sources, *(axis.vocabulary for axis in axes)}
        old_size = len(self._saved_axes.vocabularies.get(old.parent, {}).get("words", rows))
        if not is_followed and not (len(rows) and np.array_equal(rows[:old_size], np.arange(old_size))):
            raise ConfigError(
                f"{name} has changed, and the weights that it numbers cannot be found, so their rows could not follow. "
                "Give its output straight to an Embedding, or add the new words at its end."
            )
        if not is_exact:
            self._cautions.append(
                f"{name}: some values now get another row"
                + ("" if len(rows) else ". Rows follow a hash only to a multiple of its bins")
            )
        return TensorPlan(name, "grown" if is_exact else "changed", "rows follow their values" * bool(len(rows)))

    def _dropped(self) -> Iterator[TensorPlan]:
        carried_keys = set(self._pairs.values())
        for key, entry in self._old.entries.items():
            if (
                entry.role in ("weight", "vocabulary")
                and key not in carried_keys
                and not key.endswith(("(ids)", "(counters)"))
            ):
                owner = self._old.label(entry.parent or key)
                self._cautions.append(f"{owner} is dropped")
                yield TensorPlan(self._old.label(key), "dropped", str(list(entry.shape)) * (entry.role == "weight"))

    def _optimizer(self) -> TensorPlan:
        was, now = (side.entries[OPTIMIZER].holds for side in (self._old, self._new))
        if was == now:
            return TensorPlan("optimizer", "kept", f"{now}, with the slots of all that is kept")
        return TensorPlan("optimizer", "new", f"{now}, with new slots" + f", in place of {was}" * bool(was))
