"""Shows every node's ids to every node's maps ahead of the steps, and resets the rows that those free."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers import IdEmbedding
from streamfit.layers.id_map import Sighting
from streamfit.learning.collectives import Group
from streamfit.learning.fast_loop import Run
from streamfit.learning.id_columns import IdColumns, id_embeddings
from streamfit.learning.naming import inner_optimizer, numbered, optimizer_slots
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.arrays import Rows
from streamfit.protocol.schedule import steps_alone

_STEPS_AT_ONCE = 128
"""Bounds the memory of the ids, of which a row may make many more than it has columns."""


class IdTables:
    """The `IdEmbedding` layers of a model whose optimizer has not made a step yet."""

    def __init__(
        self,
        model: keras.Model,
        columns: IdColumns,
        group: Group,
        tables: Sequence[SparseEmbedding],
        on_reset: Callable[[keras.Variable, tf.IndexedSlices], None],
    ) -> None:
        self._columns, self._group, self._on_reset = columns, group, on_reset
        self._layers = id_embeddings(model)
        self.maps = [layer.map for layer in self._layers]
        self._sparse = {id(table.weight): table for table in tables}
        weights = {id(layer.table.embeddings) for layer in self._layers}
        optimizers = (model.optimizer, inner_optimizer(model.optimizer))
        owned = {id(slot): (slot, weight) for each in optimizers for slot, weight, _ in optimizer_slots(each)}
        self._slots = [
            (weight, slot, slot.value[:1])
            for slot, weight in owned.values()
            if id(weight) in weights and slot.shape[:1] == weight.shape[:1]
        ]
        """Each with its weight, and with the value that its rows begin with."""

    def totals(self) -> dict[str, dict[str, int]]:
        taken: Counter[str] = Counter()
        return {numbered(layer.title, taken): layer.map.totals() for layer in self._layers}

    def looked_up(self, rows: Rows) -> Rows:
        """The rows with the further columns that a step takes. No id counts as seen."""
        if not self._layers:
            return rows
        keys = self._columns.keys(rows, np.array([[0, len(rows[0])]]))
        return [*rows, *(layer.map.find(each) for layer, each in zip(self._columns.uses, keys, strict=True))]

    def train(self, run: Run, rows: Rows, step_plan: np.ndarray, first: int) -> np.ndarray:
        """A `Run` around `run`. Every node must be given the same steps."""
        if not self._layers:
            return run(rows, step_plan, first)
        losses = []
        for start in range(0, len(step_plan), _STEPS_AT_ONCE):
            own, plan = steps_alone(rows, step_plan[start : start + _STEPS_AT_ONCE])
            found, freed = self._sight(self._columns.keys(own, plan), plan)
            for begin, end in itertools.pairwise(sorted({0, len(plan)}.union(*(each for _, each in freed)))):
                for layer, each in freed:
                    if begin in each:
                        self._reset(layer, each[begin])
                losses.append(run(*steps_alone([*own, *found], plan[begin:end]), first + start + begin))
        return np.concatenate(losses)

    def _sight(
        self, keys: list[np.ndarray], plan: np.ndarray
    ) -> tuple[list[np.ndarray], list[tuple[IdEmbedding, dict[int, np.ndarray]]]]:
        """Returns each use's rows, and for each layer the rows that are freed before each step."""
        uses, freed = self._columns.uses, []
        found: dict[int, np.ndarray] = {}
        for layer in self._layers:
            own = [index for index, each in enumerate(uses) if each is layer]
            if not layer.trainable:
                found |= {index: layer.map.find(keys[index]) for index in own}
            elif own:
                widths = [int(np.prod(keys[index].shape[1:])) for index in own]
                flat = [keys[index].reshape(len(keys[index]), width) for index, width in zip(own, widths, strict=True)]
                ids = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
                sighting = self._shared(layer, ids.ravel(), plan[:, 1] * sum(widths), plan[:, 2])
                pieces = np.split(sighting.rows.reshape(ids.shape), np.cumsum(widths)[:-1], axis=1)
                found |= {index: each.reshape(keys[index].shape) for index, each in zip(own, pieces, strict=True)}
                freed.append((layer, sighting.freed))
        return [found[index] for index in range(len(uses))], freed

    def _shared(self, layer: IdEmbedding, ids: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> Sighting:
        """Sights the ids of all nodes, and returns this node's rows."""
        if self._group.size == 1:
            return layer.map.sight(ids, counts, rows)
        nodes = self._group.gather_arrays(ids, counts.astype(np.int64))
        by_step = zip(*(np.split(each, np.cumsum(sizes)[:-1]) for each, sizes in nodes), strict=True)
        sizes = np.stack([each for _, each in nodes], axis=1)
        sighting = layer.map.sight(np.concatenate([each for step in by_step for each in step]), sizes.sum(axis=1), rows)
        pieces = np.split(sighting.rows, np.cumsum(sizes)[:-1])
        return sighting._replace(rows=np.concatenate(pieces[self._group.rank :: self._group.size]))

    def _reset(self, layer: IdEmbedding, freed: np.ndarray) -> None:
        weight, rows = layer.table.embeddings, tf.constant(freed)
        self._on_reset(weight, tf.IndexedSlices(layer.reset(freed), rows))
        for owner, slot, initial in self._slots:
            if owner is weight:
                values = tf.broadcast_to(initial, [len(freed), *slot.shape[1:]])
                slot.value.scatter_update(tf.IndexedSlices(values, rows))
        if table := self._sparse.get(id(weight)):
            table.mark_shared(rows)
