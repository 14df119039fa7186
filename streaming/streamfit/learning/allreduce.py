"""One guarded optimizer step with the gradients of all nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from streamfit.layers.base import Pooled
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.collectives import Group, pack, unpack
from streamfit.learning.guard import SavedValues, either, only_if, sums_finite
from streamfit.learning.objective import Share
from streamfit.learning.packing import Columns
from streamfit.learning.steps import Steps


class Contribution(NamedTuple):
    """What one node brings to a step."""

    finite: Tensor
    dense: Tensor
    """The guard's flag, the loss's mass, the dense gradients and `Pooled` layers' sums, for one all-reduce."""
    sparse: list[tuple[Tensor, Tensor]]
    """The values and the rows of each sparse gradient."""


class AllReduce:
    """The parts of such a step. The others are traced after `contribution`, which notes the form of the gradients."""

    def __init__(self, steps: Steps, group: Group) -> None:
        self._steps, self._group = steps, group
        self._dense: dict[int, tf.TensorSpec] = {}
        self._sparse: dict[int, tf.TensorSpec] = {}
        self._is_divided = False
        self._pooled: list[tuple[Pooled, list[tf.TensorSpec]]] = []

    @property
    def is_dense(self) -> bool:
        return not self._sparse

    @property
    def _dense_specs(self) -> list[tf.TensorSpec]:
        return [*self._dense.values(), *(each for _, specs in self._pooled for each in specs)]

    def step(self, contribute: Callable[[], Contribution], share: Share, update: Callable[..., Tensor]) -> Tensor:
        """Returns whether the step was applied. All nodes must run one `update`, or they would round differently."""
        before = SavedValues(self._steps.scratch)
        mine = tf.cond(share.fraction > 0, contribute, self.no_contribution)
        (summed,) = self._group.reduce([mine.dense], self._steps.dtype)
        slices = [
            tf.IndexedSlices(tf.ensure_shape(values, [None, *like.shape[1:]]), rows, tf.constant(list(like.shape)))
            for (values, rows), like in zip(mine.sparse, self._sparse.values(), strict=True)
        ]
        applied = update(summed, self._group.gather(slices, self._steps.dtype))
        either(applied, lambda: None, before.restore)
        return applied

    def contribution(self, columns: Columns, share: Share) -> Contribution:
        pooled: list[tuple[Pooled, Sequence[Tensor]]] = []
        with keras_compat.overriding_all(
            self._steps.pooling, "fold", lambda layer, *sums: pooled.append((layer, sums))
        ):
            gradients, finite, mass = self._steps.gradients(columns, share)
        self._pooled = [(layer, list(map(tf.TensorSpec.from_tensor, sums))) for layer, sums in pooled]
        self._is_divided = mass is not None
        for index, gradient in gradients.items():
            weight = self._steps.weights[index]
            kind = self._sparse if isinstance(gradient, tf.IndexedSlices) else self._dense
            kind[index] = tf.TensorSpec(weight.shape, weight.dtype)
        dense = [tf.ensure_shape(gradients[index], like.shape) for index, like in self._dense.items()]
        if sums := [each for _, own in pooled for each in own]:
            dense, finite = dense + sums, finite & sums_finite(sums)
        sparse = [(gradients[index].values, tf.cast(gradients[index].indices, tf.int32)) for index in self._sparse]
        return Contribution(finite, pack([~finite, 0.0 if mass is None else mass, *dense], self._steps.dtype), sparse)

    def no_contribution(self, finite: bool = True) -> Contribution:
        size = 2 + sum(each.shape.num_elements() for each in self._dense_specs)
        empty = [
            (tf.zeros([0, *each.shape[1:]], each.dtype), tf.zeros([0], tf.int32)) for each in self._sparse.values()
        ]
        return Contribution(tf.constant(finite), tf.zeros([size], self._steps.dtype), empty)

    def update(self, summed: Tensor, slices: Sequence[tf.IndexedSlices], in_xla: bool = False) -> Tensor:
        """Applies the nodes' combined gradients, unless some node's were not finite."""

        def apply() -> None:
            _, mass, *dense = unpack(summed, [tf.TensorSpec([]), tf.TensorSpec([]), *self._dense_specs])
            dense, sums = dense[: len(self._dense)], iter(dense[len(self._dense) :])
            for layer, specs in self._pooled:
                layer.fold(*(next(sums) for _ in specs))
            gradients = dict(sorted(zip([*self._dense, *self._sparse], [*dense, *slices], strict=True)))
            if self._is_divided:
                gradients = {index: _divide(gradient, mass) for index, gradient in gradients.items()}
            self._steps.apply(gradients, in_xla)

        finite = tf.equal(summed[0], 0)
        if in_xla:
            only_if(finite, apply)
        else:
            either(finite, apply, lambda: None)
        return finite


def _divide(gradient: Tensor, mass: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_divide(gradient.values, mass), gradient.indices, gradient.dense_shape)
    return tf.math.divide_no_nan(gradient, tf.cast(mass, gradient.dtype))
