"""One guarded optimizer step on a node alone, and the parts of it that all nodes make together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Pooled
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.calibration import Calibration
from streamfit.learning.guard import SavedValues, all_finite, either, is_float, only_if, sums_finite, written_by
from streamfit.learning.id_columns import IdColumns
from streamfit.learning.late_labels import corrected_weights
from streamfit.learning.naming import seed_states
from streamfit.learning.objective import Loss, Share, forward, has_own_step
from streamfit.learning.packing import Columns, blank_rows, model_data
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.schema import Signature


class Steps:
    """The kinds of step. Each returns whether it was applied. They are traced, never run eagerly."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        ids: IdColumns,
        tables: Sequence[SparseEmbedding],
        calibration: Calibration,
    ) -> None:
        self._calibration = calibration
        self.scores = [*model.metrics_variables, *calibration.variables]
        self._model = model
        self._signature = signature
        self._ids = ids
        sample = blank_rows(signature, 2)
        self.pooling = [each for each in keras_compat.all_layers(model) if isinstance(each, Pooled)]
        self.weights = model.trainable_weights
        self._tables = {id(table.weight): table for table in tables}
        self._own = has_own_step(model)
        self.dtype = tf.float64 if any(each.dtype == "float64" for each in model.weights) else tf.float32
        self.statistics = model.non_trainable_weights if self._own else written_by(lambda: self._score(sample), model)
        """The non-trainable weights that training changes, such as batch norm's."""
        self.scratch = [*self.statistics, *self.scores]
        """What a step has changed by the time that it can be judged."""
        self._learned = [*self.weights, *model.optimizer.variables]

    def local_step(self, columns: Columns, check_every_step: bool) -> Tensor:
        if self._own:
            return self.undone_unless_finite(lambda: self._keras_step(self._model.train_step, columns))
        if check_every_step:
            return self.undone_unless_finite(lambda: self.local_step(columns, check_every_step=False))
        before = SavedValues(self.scratch)
        gradients, finite, _ = self.gradients(columns, None)
        either(finite, lambda: self.apply(gradients, in_xla=False), before.restore)
        return finite

    def compiled_step(self, columns: Columns, is_sound: Callable[[], Tensor]) -> Tensor:
        """`local_step` for XLA. It also refuses a step unless `is_sound`, and leaves `scratch` to its caller."""
        if self._own:
            return self.undone_unless_finite(lambda: self._keras_step(self._model.train_step, columns) & is_sound())
        gradients, finite, _ = self.gradients(columns, None)
        finite &= is_sound()
        only_if(finite, lambda: self.apply(gradients, in_xla=True))
        return finite

    def forward(self, columns: Columns) -> None:
        """Calls the model's layers as a step would."""
        if self._own:
            self._keras_step(self._model.train_step, columns)
        else:
            self._score(columns)

    def score_only(self, columns: Columns) -> Tensor:
        """Scores as `evaluate` would. A minibatch whose loss is not finite is left out of the scores."""
        before = SavedValues(self.scores)
        finite = self._keras_step(self._model.test_step, columns)
        either(finite, lambda: None, before.restore)
        return finite

    def score_in_training_mode(self, columns: Columns) -> Tensor:
        """Scores as a step would, so a minibatch that the guard is going to drop is left out here too."""
        if self._own:
            return self.score_only(columns)
        state, scores = (
            SavedValues([*self.statistics, *seed_states(self._model)]),
            SavedValues(self.scores),
        )
        finite = sums_finite([self._score(columns).objective, *(each.value for each in self.statistics)])
        state.restore()
        either(finite, lambda: None, scores.restore)
        return finite

    def _score(self, columns: Columns, share: Share | None = None) -> Loss:
        data = model_data(self._model, self._signature, columns)
        reweigh = partial(corrected_weights, self._signature, self._calibration.outputs, columns)
        with self._ids.played_back(columns), self._calibration.watching():
            return forward(
                self._model, *data, tf.shape(columns[0])[0], share, reweigh if self._signature.late_shares else None
            )

    def gradients(self, columns: Columns, share: Share | None) -> tuple[dict[int, Tensor], Tensor, Tensor]:
        """The gradients by their places in `weights`, whether all is finite, and `Loss.mass`."""
        optimizer = self._model.optimizer
        with tf.GradientTape() as tape:
            loss = self._score(columns, share)
            scaled = optimizer.scale_loss(loss.objective)
        found = tape.gradient(scaled, [weight.value for weight in self.weights])
        gradients = {index: gradient for index, gradient in enumerate(found) if gradient is not None}
        checked = [loss.objective, *(each.value for each in self.statistics)]
        # Loss scaling finds its scale by overflowing, and drops those updates itself.
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            checked += [getattr(gradient, "values", gradient) for gradient in gradients.values()]
        return gradients, sums_finite(checked), loss.mass

    def apply(self, gradients: dict[int, Tensor], in_xla: bool) -> None:
        if not gradients:
            raise ValueError("The loss depends on none of the model's trainable weights.")
        rest = []
        for index, gradient in gradients.items():
            if id(self.weights[index]) in self._tables:
                self._tables[id(self.weights[index])].apply(gradient, in_xla)
            else:
                rest.append((gradient, self.weights[index]))
        if rest:
            self._model.optimizer.apply_gradients(rest)
        else:
            keras_compat.count_step(self._model.optimizer)

    def _keras_step(self, step: Callable[[Any], Any], columns: Columns) -> Tensor:
        data = model_data(self._model, self._signature, columns)
        tracker = keras_compat.loss_tracker(self._model)
        counted = tracker.count.value.read_value()
        with (
            keras_compat.counting_rows(self._model, tf.shape(columns[0])[0]),
            self._ids.played_back(columns),
            self._calibration.watching(),
        ):
            logs = step(keras.utils.pack_x_y_sample_weight(*data))
        if not isinstance(logs, dict) or "loss" not in logs:
            return tf.constant(True)
        rows = tf.where(tracker.count.value == counted, tf.shape(columns[0])[0], 0)
        tracker.update_state(logs["loss"], sample_weight=rows)
        return all_finite([tf.convert_to_tensor(logs["loss"])])

    def undone_unless_finite(self, step: Callable[[], Tensor]) -> Tensor:
        """Makes a step that cannot be judged before it applies, and undoes a bad one. That copies all state."""
        before = SavedValues([*self._learned, *self.scratch])
        applied = step()
        finite = applied & all_finite(each.value for each in (*self._learned, *self.statistics) if is_float(each))
        either(finite, lambda: None, before.restore)
        return finite
