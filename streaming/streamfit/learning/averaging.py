"""Brings together nodes that have each made steps alone."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from streamfit.layers.optimizer import merged
from streamfit.learning import Tensor
from streamfit.learning.collectives import Group
from streamfit.learning.guard import is_float
from streamfit.learning.tables import SparseEmbedding


class Averaging:
    """Averages the nodes' variables. Each node counts by the rows that it has learned."""

    def __init__(
        self, group: Group, dtype: tf.DType, weights: Sequence[keras.Variable], tables: Sequence[SparseEmbedding]
    ) -> None:
        self._group = group
        self._dtype = dtype
        self._tables = [(table, tf.Variable(table.weight.value)) for table in tables]
        in_tables = {id(table.weight) for table in tables}
        self._dense = [(each.value, tf.Variable(each.value)) for each in weights if id(each) not in in_tables]

    def anchor(self) -> None:
        """Takes loaded weights as those from which changes are measured. Averaging itself keeps that up."""
        for weight, anchor in (*self._dense, *((table.weight.value, anchor) for table, anchor in self._tables)):
            anchor.assign(weight)

    def anchor_rows(self, weight: keras.Variable, rows: tf.IndexedSlices) -> None:
        """The same for some rows that every node has set to these values."""
        for variable, anchor in (*self._dense, *((table.weight.value, anchor) for table, anchor in self._tables)):
            if variable is weight.value:
                anchor.scatter_update(rows)

    def share(self, rows: Tensor) -> Tensor:
        """Returns this node's share of all rows. Unlike a row count, it cannot make a product overflow."""
        rows = tf.cast(rows, self._dtype)
        (total,) = self._group.reduce([rows], self._dtype)
        return tf.where(total > 0, rows / total, 1 / self._group.size)

    def weights(self, share: Tensor) -> None:
        """Averages the change rather than the weights, so that untouched ones keep their bits."""
        means = self._means([weight - anchor for weight, anchor in self._dense], share)
        for (weight, anchor), mean in zip(self._dense, means, strict=True):
            weight.assign(anchor.assign_add(mean))
        for table, anchor in self._tables:
            mine = table.unshared()
            rows, change = self._row_means(mine, tf.gather(table.weight.value, mine) - tf.gather(anchor, mine), share)
            for variable, values in zip(
                (anchor, table.weight.value), [tf.gather(anchor, rows) + change] * 2, strict=True
            ):
                variable.scatter_update(tf.IndexedSlices(values, rows))
            table.mark_shared(rows)

    def others(self, variables: Sequence[keras.Variable], share: Tensor) -> None:
        """Brings together statistics, random state and the optimizer's variables."""
        in_tables = {id(slot) for table, _ in self._tables for slot in table.slots}
        dense = [each for each in variables if id(each) not in in_tables]
        # An average would round the learning rate, and make no sense of a counter.
        averaged = [each.value for each in dense if is_float(each) and len(each.shape)]
        greatest = [each.value for each in dense if not (is_float(each) and len(each.shape))]
        values = self._means(averaged, share) + self._group.reduce(greatest, tf.float64, np.maximum)
        for variable, value in zip([*averaged, *greatest], values, strict=True):
            variable.assign(value)
        for table, _ in self._tables:
            touched = table.touched()
            for slot in table.slots:
                rows, means = self._row_means(touched, tf.gather(slot.value, touched), share)
                slot.value.scatter_update(tf.IndexedSlices(means, rows))

    def _means(self, values: Sequence[Tensor], share: Tensor) -> list[Tensor]:
        return self._group.reduce([tf.cast(share, each.dtype) * each for each in values], self._dtype)

    def _row_means(self, rows: Tensor, values: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        (everyones,) = self._group.gather([tf.IndexedSlices(tf.cast(share, values.dtype) * values, rows)], self._dtype)
        rows, summed = merged(everyones.indices)
        return rows, summed(everyones.values)
