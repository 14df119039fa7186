"""Keeps each model's predictions with the waiting events, and has them scored when the windows close."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamfit.engine.held_model import HeldModel
from streamfit.engine.interleaving import Predictions
from streamfit.engine.spool import Spool
from streamfit.join.columns import ModelColumns, stored_name
from streamfit.join.lessons import Closed
from streamfit.protocol.training import Predicted, TrainingReport
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.arrays import is_list

_BYTES_AT_ONCE = 16 << 20


class HonestScores:
    """For one micro-batch. They are scored after its training, which uses the metrics' variables meanwhile."""

    def __init__(
        self, models: Sequence[HeldModel], base: Manifest, spools: dict[str, Spool[tuple[str, Predicted]]]
    ) -> None:
        self._models, self._spools = models, spools
        self._names = {
            (held.name, output): _column_name(held, output, base) for held in models for output in held.widths
        }
        self.scored = 0
        """The champion's predictions."""

    def as_columns(self, predictions: Predictions) -> dict[str, pa.Array]:
        return {
            self._names[key]: pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
            for key, values in predictions.items()
        }

    def add(self, closed: Closed) -> None:
        rows, positions = closed.rows, closed.labelled.positions
        for held in self._models:
            signature = held.signature
            assert signature is not None
            weights = np.ones(len(rows), np.float32)
            if signature.weight:
                found = ModelColumns([signature.columns[signature.weight.column]], ()).events(rows)
                weights[:], weights[found.positions] = 0, _values(found.rows.column(0))[:, 0]
            for output, use in signature.labels.items():
                labels, name = closed.labelled.labels.get(signature.columns[use.column]), self._names[held.name, output]
                if labels is None or name not in rows.schema.names or not len(positions):
                    continue
                values = _values(rows.column(name))[positions]
                if (known := ~np.isnan(values).any(axis=1)).any():
                    own = Predicted(_values(labels)[known], values[known], weights[positions[known]])
                    self._spools[held.name].add((output, own), sum(each.nbytes for each in own))
                    self.scored += len(own.labels) * (held is self._models[0])

    def report(self, held: HeldModel, trained: TrainingReport | None) -> TrainingReport:
        """The report of its training, if it had any, with these scores in place of its own."""
        report = replace(trained or TrainingReport(metric_names=held.metric_names), honest_losses=[])
        pieces: dict[str, list[Predicted]] = {}
        size = 0
        for (output, predicted), is_last in self._spools[held.name].with_last():
            pieces.setdefault(output, []).append(predicted)
            if (size := size + predicted.predictions.nbytes + predicted.labels.nbytes) >= _BYTES_AT_ONCE or is_last:
                found = held.assess(
                    {name: Predicted(*map(np.concatenate, zip(*own, strict=True))) for name, own in pieces.items()}
                )
                scores = {key: getattr(found, key) for key in ("scores", "recent", "overall", "label_counts")}
                report = replace(
                    report, honest_losses=[*report.progressive_losses, *found.progressive_losses], **scores
                )
                pieces, size = {}, 0
        return report


def _column_name(held: HeldModel, output: str, base: Manifest) -> str:
    """A prediction stops counting when its model is rolled back, or when its label comes to mean something else."""
    assert held.signature is not None
    label = stored_name(held.columns[held.signature.labels[output].column])
    meaning = hashlib.sha256(repr((label, output, held.widths[output], base.last_rollback)).encode()).hexdigest()[:8]
    return f"prediction:{base.accounts[held.name].lineage}:{meaning}"


def _values(array: pa.Array) -> np.ndarray:
    return (array.flatten() if is_list(array.type) else array).to_numpy().reshape(len(array), -1)
