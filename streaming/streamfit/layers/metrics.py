"""The area under the ROC curve, for chances of any size."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from streamfit.layers.base import Tensor, serializable

_BINS = 600
_LARGEST_LOGIT = 15


@serializable
class LogitAUC(keras.Metric):
    """The AUC from bins of the log-odds. Keras's 200 even thresholds put all chances under 0.5% into one.

    For classes, it ranks the true class's chance against all other chances, over all rows.
    """

    def __init__(self, name: str = "auc", **keywords: Any) -> None:
        super().__init__(name=name, **keywords)
        self.counts = self.add_variable((2, _BINS), "zeros", name="counts")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels, classes = tf.reshape(tf.cast(y_true, tf.float32), [-1, 1]), y_pred.shape[-1]
        labels = labels if classes == 1 else tf.one_hot(tf.cast(labels[:, 0], tf.int32), classes)
        weights = 1.0 if sample_weight is None else tf.reshape(tf.cast(sample_weight, tf.float32), [-1, 1])
        logits = tf.math.log(y_pred + 1e-7) - tf.math.log(1 - y_pred + 1e-7)
        bins = tf.clip_by_value(tf.cast((logits / _LARGEST_LOGIT + 1) * (_BINS / 2), tf.int32), 0, _BINS - 1)
        counts = [tf.math.unsorted_segment_sum(weights * each, bins, _BINS) for each in (1 - labels, labels)]
        self.counts.assign_add(tf.stack(counts))

    def result(self) -> Tensor:
        """NaN until there have been both kinds of label."""
        negatives, positives = tf.unstack(tf.convert_to_tensor(self.counts))
        below = (tf.cumsum(negatives) - negatives / 2) / tf.reduce_sum(negatives)
        return tf.reduce_sum(positives * below) / tf.reduce_sum(positives)
