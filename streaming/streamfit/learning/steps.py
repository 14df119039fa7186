"""One guarded optimizer step, on a node alone or in step with the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.collectives import Group
from streamfit.learning.guard import SavedValues, all_finite, either, is_float, sums_finite, written_by
from streamfit.learning.naming import seed_states
from streamfit.learning.objective import Loss, Share, forward, has_own_step
from streamfit.learning.packing import Columns, model_data
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.schema import Signature


class Steps:
    """The kinds of step. Each returns whether it was applied. They are traced, never run eagerly."""

    def __init__(
        self, model: keras.Model, signature: Signature, group: Group, sample: Columns, tables: Sequence[SparseEmbedding]
    ) -> None:
        self._model = model
        self._signature = signature
        self._group = group
        self._weights = model.trainable_weights
        self._tables = {id(table.weight): table for table in tables}
        self._own = has_own_step(model)
        self.dtype = tf.float64 if any(each.dtype == "float64" for each in model.weights) else tf.float32
        self.statistics = model.non_trainable_weights if self._own else written_by(lambda: self._score(sample), model)
        """The non-trainable weights that training changes, such as batch norm's."""
        self._scratch = [*self.statistics, *model.metrics_variables]
        self._learned = [*self._weights, *model.optimizer.variables]
        self._sparse: dict[int, bool] = {}
        self._divided = False

    def local_step(self, columns: Columns, check_every_step: bool) -> Tensor:
        if self._own:
            return self._undone_unless_finite(lambda: self._keras_step(self._model.train_step, columns))
        if check_every_step:
            return self._undone_unless_finite(lambda: self.local_step(columns, check_every_step=False))
        before = SavedValues(self._scratch)
        gradients, finite, _ = self._gradients(columns, None)
        either(finite, lambda: self._apply(gradients), before.restore)
        return finite

    def allreduce_step(
        self, columns: Columns, share: Share, check_every_step: bool, speed_up: Callable[..., Any]
    ) -> Tensor:
        """Steps with the gradients of all nodes. `speed_up` wraps the part that needs no other node."""
        if check_every_step:
            return self._undone_unless_finite(lambda: self.allreduce_step(columns, share, False, speed_up))
        before = SavedValues(self._scratch)
        pieces, finite, mass = tf.cond(
            share.fraction > 0, lambda: speed_up(self._contribution)(columns, share), self._no_contribution
        )
        gradients, finite = self._exchange(pieces, finite, mass)
        either(finite, lambda: self._apply(gradients), before.restore)
        return finite

    def score_only(self, columns: Columns) -> Tensor:
        """Scores as `evaluate` would. A minibatch whose loss is not finite is left out of the scores."""
        before = SavedValues(self._model.metrics_variables)
        finite = self._keras_step(self._model.test_step, columns)
        either(finite, lambda: None, before.restore)
        return finite

    def score_in_training_mode(self, columns: Columns) -> Tensor:
        """Scores as a step would, so a minibatch that the guard is going to drop is left out here too."""
        if self._own:
            return self.score_only(columns)
        state, scores = (
            SavedValues([*self.statistics, *seed_states(self._model)]),
            SavedValues(self._model.metrics_variables),
        )
        finite = sums_finite([self._score(columns).objective, *(each.value for each in self.statistics)])
        state.restore()
        either(finite, lambda: None, scores.restore)
        return finite

    def _score(self, columns: Columns, share: Share | None = None) -> Loss:
        data = model_data(self._model, self._signature, columns)
        return forward(self._model, *data, tf.shape(columns[0])[0], share)

    def _gradients(self, columns: Columns, share: Share | None) -> tuple[dict[int, Tensor], Tensor, Tensor]:
        optimizer = self._model.optimizer
        with tf.GradientTape() as tape:
            loss = self._score(columns, share)
            scaled = optimizer.scale_loss(loss.objective)
        found = tape.gradient(scaled, [weight.value for weight in self._weights])
        gradients = {index: gradient for index, gradient in enumerate(found) if gradient is not None}
        checked = [loss.objective, *(each.value for each in self.statistics)]
        # Loss scaling finds its scale by overflowing, and drops those updates itself.
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            checked += [getattr(gradient, "values", gradient) for gradient in gradients.values()]
        return gradients, sums_finite(checked), loss.mass

    def _apply(self, gradients: dict[int, Tensor]) -> None:
        if not gradients:
            raise ValueError("The loss depends on none of the model's trainable weights.")
        rest = []
        for index, gradient in gradients.items():
            if id(self._weights[index]) in self._tables:
                self._tables[id(self._weights[index])].apply(gradient)
            else:
                rest.append((gradient, self._weights[index]))
        if rest:
            self._model.optimizer.apply_gradients(rest)
        else:
            keras_compat.count_step(self._model.optimizer)

    def _contribution(self, columns: Columns, share: Share) -> tuple[dict[int, Tensor], Tensor, Tensor]:
        gradients, finite, mass = self._gradients(columns, share)
        self._sparse = {index: isinstance(each, tf.IndexedSlices) for index, each in gradients.items()}
        self._divided = mass is not None
        pieces = {
            index: (each.values, tf.cast(each.indices, tf.int32)) if self._sparse[index] else each
            for index, each in gradients.items()
        }
        return pieces, finite, tf.constant(0.0) if mass is None else mass

    def _no_contribution(self) -> tuple[dict[int, Tensor], Tensor, Tensor]:
        """Traced after `_contribution`, which notes the form of the gradients."""
        pieces = {}
        for index, sparse in self._sparse.items():
            shape, dtype = self._weights[index].shape, self._weights[index].dtype
            empty = (tf.zeros([0, *shape[1:]], dtype), tf.zeros([0], tf.int32))
            pieces[index] = empty if sparse else tf.zeros(shape, dtype)
        return pieces, tf.constant(True), tf.constant(0.0)

    def _exchange(self, pieces: dict[int, Tensor], finite: Tensor, mass: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """One all-reduce carries the dense gradients and the guard's flag."""
        group = self._group
        dense, sparse = {}, {}
        for index, piece in pieces.items():
            shape = self._weights[index].shape
            if self._sparse[index]:
                values = tf.ensure_shape(piece[0], [None, *shape[1:]])
                sparse[index] = tf.IndexedSlices(values, piece[1], tf.constant(list(shape)))
            else:
                dense[index] = tf.ensure_shape(piece, shape)
        failures, mass, *summed = group.reduce([1 - tf.cast(finite, tf.int32), mass, *dense.values()], self.dtype)
        gathered = group.gather(list(sparse.values()), self.dtype)
        gradients = dict(sorted(zip([*dense, *sparse], [*summed, *gathered], strict=True)))
        if self._divided:
            gradients = {index: _divide(gradient, mass) for index, gradient in gradients.items()}
        return gradients, tf.equal(failures, 0)

    def _keras_step(self, step: Callable[[Any], Any], columns: Columns) -> Tensor:
        data = model_data(self._model, self._signature, columns)
        tracker = keras_compat.loss_tracker(self._model)
        counted = tracker.count.value.read_value()
        logs = step(keras.utils.pack_x_y_sample_weight(*data))
        if not isinstance(logs, dict) or "loss" not in logs:
            return tf.constant(True)
        rows = tf.where(tracker.count.value == counted, tf.shape(columns[0])[0], 0)
        tracker.update_state(logs["loss"], sample_weight=rows)
        return all_finite([tf.convert_to_tensor(logs["loss"])])

    def _undone_unless_finite(self, step: Callable[[], Tensor]) -> Tensor:
        """Makes a step that cannot be judged before it applies, and undoes a bad one. That copies all state."""
        before = SavedValues([*self._learned, *self._scratch])
        applied = step()
        finite = applied & all_finite(each.value for each in (*self._learned, *self.statistics) if is_float(each))
        either(finite, lambda: None, before.restore)
        return finite


def _divide(gradient: Tensor, mass: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_divide(gradient.values, mass), gradient.indices, gradient.dense_shape)
    return tf.math.divide_no_nan(gradient, tf.cast(mass, gradient.dtype))
