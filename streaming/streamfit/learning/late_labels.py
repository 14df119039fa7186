"""Fits a model to labels that come late: a weight for each output, and the correction for fake negatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from streamfit.learning import Tensor
from streamfit.learning.objective import has_own_step
from streamfit.learning.outputs import ScoredOutput, row_means
from streamfit.learning.packing import Columns, label_data, sample_weights
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.schema import LateLabels, Signature, TensorBinding, late_share_column, weight_column
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import sources


def with_late_labels(signature: Signature, late: LateLabels) -> Signature:
    """Adds the columns that the join fills in."""
    columns = list(signature.columns)

    def use(column: Column) -> TensorBinding:
        columns.extend([column] * (column not in columns))
        return TensorBinding(columns.index(column), "float32", ())

    labels = {output: sources(columns[each.column])[0] for output, each in signature.labels.items()}
    weights = {output: use(weight_column(label)) for output, label in labels.items() if late.is_weighted}
    shares = {output: use(late_share_column(label)) for output, label in labels.items() if label in late.corrected}
    return replace(signature, columns=tuple(columns), output_weights=weights, late_shares=shares)


def require_fit(model: keras.Model, signature: Signature, outputs: Sequence[ScoredOutput]) -> None:
    """Refuses a model whose kept predictions could not be scored, or that `wait` cannot correct."""
    plain = {each.name for each in outputs if each.shape is not None}
    if lacking := [name for name in signature.labels if name not in plain or name not in signature.outputs]:
        raise ConfigError(
            f"With [labels], a prediction is kept until its label comes, and is then scored by the compiled loss. So "
            f"each label needs an output of a fixed shape with a loss in `compile`, and {lacking[0]!r} has none."
        )
    if signature.late_shares and has_own_step(model):
        raise ConfigError("labels.wait: its weights depend on the prediction, so the model cannot have a train_step.")
    for output in (each for each in outputs if each.name in signature.late_shares and not each.is_yes_or_no):
        raise ConfigError(
            f"labels.wait: only a yes-or-no label can be corrected, and the loss of {output.name!r} is "
            f"{output.kind or output.loss.name}. Remove `wait`, so that events are learned when their window closes."
        )


def corrected_weights(signature: Signature, outputs: Sequence[ScoredOutput], columns: Columns, predicted: Any) -> Any:
    """The sample weights, with each negative's times the chance that it is a real one.

    If a share q of the positives comes after the wait, each of those was a negative first. Of the negatives with a
    chance p, (1 - p) / (1 - p + p q) are then real. This is ES-DFM (Yang and others, 2021) with the model's own p, and
    with one q for all rows in place of a second model.
    """
    labels, leaves = keras.tree.flatten(label_data(signature, columns)[0]), keras.tree.flatten(predicted)
    factors: dict[str, Tensor] = {}
    for output in (each for each in outputs if each.name in signature.late_shares):
        chances = output.chances(leaves[signature.outputs.index(output.name)])
        fake = chances * columns[signature.late_shares[output.name].column]
        is_positive = row_means(labels[output.label]) > 0
        factors[output.name] = tf.where(is_positive, 1.0, 1 - tf.math.divide_no_nan(fake, 1 - chances + fake))
    return sample_weights(signature, columns, factors)
