"""Pairs each of a model's compiled losses with the output and the label that Keras gives it."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import keras
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.packing import blank_rows, model_data
from streamfit.protocol.schema import Signature

log = logging.getLogger("streamfit")

BINARY = {"binary_crossentropy", "binary_focal_crossentropy"}
SPARSE = "sparse_categorical_crossentropy"


@dataclass(frozen=True)
class ScoredOutput:
    """An output that has a compiled loss."""

    name: str
    """Its key in `Signature.labels`."""
    label: int
    """Its place among the flattened labels."""
    loss: keras.losses.Loss
    loss_weight: float
    shape: tuple[int, ...] | None
    """Of one row. None if it varies, or if a mask leaves out padding."""

    @property
    def kind(self) -> str:
        """The name of the loss's function."""
        return getattr(getattr(self.loss, "fn", None), "__name__", "")

    @property
    def takes_logits(self) -> bool:
        return bool(keras_compat.loss_options(self.loss).get("from_logits"))

    @property
    def is_yes_or_no(self) -> bool:
        if self.shape is None:
            return False
        return (self.kind in BINARY and len(self.shape) < 2) or (self.kind == SPARSE and self.shape == (2,))

    def chances(self, predicted: Tensor) -> Tensor:
        """Each row's chance of a yes. Flags that lie side by side give their mean."""
        values = tf.stop_gradient(tf.cast(predicted, tf.float32))
        if self.kind == SPARSE:
            return (tf.nn.softmax(values) if self.takes_logits else values)[:, 1]
        return row_means(tf.sigmoid(values) if self.takes_logits else values)


def row_means(values: Tensor) -> Tensor:
    return tf.reduce_mean(tf.cast(values, tf.float32), list(range(1, values.shape.rank)))


def scored_outputs(model: keras.Model, signature: Signature) -> list[ScoredOutput]:
    """In the order of the losses. It is empty if only the model's own code knows what its labels are for."""
    compiled = keras_compat.compiled_loss(model)
    if compiled is None or not compiled.built or not signature.labels:
        return []
    pairs: list[tuple[int, Tensor]] = []

    def trace() -> None:
        x, y, _ = model_data(model, signature, blank_rows(signature, 2))
        places = {id(label): place for place, label in enumerate(keras.tree.flatten(y))}

        def note(loss: keras.Loss, label: Tensor, output: Tensor, *_: object) -> Tensor:
            pairs.append((places[id(label)], output))
            return tf.zeros([])

        with keras_compat.replacing_loss_calls(model, note):
            compiled(y, keras_compat.predict(model, x, training=True))

    try:
        tf.function(trace, autograph=False).get_concrete_function()
    except Exception as error:  # a `compute_loss` or `train_step` may give the compiled loss anything
        log.debug("The compiled loss does not take the labels and the outputs as they are: %r", error)
        return []
    names, outputs = keras.tree.flatten(signature.layout.names), []
    for (place, output), term in zip(pairs, keras_compat.loss_terms(model), strict=True):
        is_plain = tf.is_tensor(output) and keras_compat.mask_of(output) is None and output.shape[1:].is_fully_defined()
        weight = 1.0 if term.loss_weights is None else float(term.loss_weights)
        outputs.append(
            ScoredOutput(names[place], place, term.loss, weight, tuple(output.shape[1:]) if is_plain else None)
        )
    return outputs
