"""`models.tally` in NumPy, for tests of the driver and the sources. Its nodes never import TensorFlow.

Only the arithmetic is here. The node's server, row buffer, schedule and messages, and the checkpoint's format, are the
real ones. `python -m tests.tally` is the real command with nodes of this kind.
"""

import math
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np

from streamfit.protocol.migration import MigrationPlan, TensorPlan
from streamfit.protocol.schema import Signature, TensorBinding
from streamfit.protocol.training import LoopChoice, StepLoss, TrainingReport
from streamfit.store.layout import OPTIMIZER, Entry
from streamfit.store.manifest import ModelRecord
from streamfit.store.matching import match
from streamfit.worker.trainee import BoundModel, Trainee
from streamfit.worker.training import Training
from streamfit_connectors.records.contract import Column
from tests import models

PROGRAM = "tests.tally:TallyTraining"


@dataclass
class Tally:
    size: int = models.TALLY_SIZE
    on_step: object = None
    offset: float = 0
    """Added to every row's loss, so that one model can be better than another."""
    fails_on: int | None = None
    """An id at which it raises."""
    label_step: int = 0
    """A row counts for its id plus its label times this, so that the tallies show which label each id got."""


def build(**options):
    return Tally(**options)


def gated(folder, **options):
    """As `models.gated_tally`."""
    return Tally(on_step=partial(models.pass_gate, folder), **options)


def builds_one(builder):
    return getattr(builder, "func", builder) in (build, gated)


def on_nodes():
    """A context in which the driver launches nodes that train a `Tally`."""
    return patch("streamfit.engine.workers._PROGRAM", PROGRAM)


class TallyLearner:
    """A row's loss is its id's weight, so a step of SGD takes one from that weight."""

    def __init__(self, tally, record, settings, ring):
        self._record = record
        self._tally, self._on_step, self._settings, self._ring = tally, tally.on_step, settings, ring
        self._weights = np.zeros((tally.size, 1), np.float32)
        self._totals = {"recent": np.zeros(2), "overall": np.zeros(2)}
        self.progress = 0

    def freeze(self, delta):
        return {"model": {"tally": self._weights.copy()}, "training": dict(self._totals)}

    def load(self, saved, arrays):
        self._weights = arrays[match(saved, self._record)["tally"]]
        self._totals = {name: arrays[name] for name in self._totals}

    def state(self):
        return {"tally": self._weights, **self._totals}

    def migrate(self, saved, arrays):
        before = arrays["tally"]
        self._weights[: len(before)] = before
        self._totals = {name: arrays[name] for name in self._totals}
        has_grown = len(before) < len(self._weights)
        return MigrationPlan([TensorPlan("tally", "grown" if has_grown else "kept")], is_needed=has_grown)

    def begin(self, xla, check_every_step):
        self._learns, self._losses, self._sums = True, [], np.zeros(2)

    def begin_scoring(self, in_training_mode):
        self._learns, self._losses, self._sums = False, [], np.zeros(2)

    def run(self, columns, step_plan, first_step):
        for start, rows, total, _ in step_plan.tolist():
            ids = columns[0][start : start + rows]
            if self._tally.label_step:
                ids = ids + self._tally.label_step * columns[1][start : start + rows, 0].astype(ids.dtype)
            if self._on_step and rows:
                self._on_step(ids)
            if self._tally.fails_on is not None and self._tally.fails_on in ids:
                raise ValueError(f"it cannot learn the id {self._tally.fails_on}")
            loss = float(self._weights[ids].sum()) + self._tally.offset * rows / self._settings.batch_size
            self._losses.append(StepLoss(loss * self._settings.batch_size, rows))
            self._sums += (loss * (total if self._learns else rows), rows)  # as Keras tracks a summed loss
            if self._learns:
                np.subtract.at(self._weights, np.concatenate(self._ring.all_gather(ids)), 1)
            self.progress += 1

    def finish(self, adds_to_scores):
        sums = self._ring.all_reduce(self._sums)
        spans = {"scores": sums}
        if self._learns:
            spans = self._added(sums) if adds_to_scores else {}
        return TrainingReport(trained=int(sums[1]), step_losses=self._losses, metric_names=("loss",), **_losses(spans))

    def predict(self, columns):
        """The rows that it has learned so far, which shows when an event was predicted."""
        return {"embedding": np.full((len(columns[0]), 1), self._tally.offset - self._weights.sum(), np.float32)}

    def assess(self, predicted):
        values, size = predicted["embedding"].predictions[:, 0].astype(float), self._settings.batch_size
        steps = [StepLoss(each.sum(), len(each)) for each in np.split(values, range(size, len(values), size))]
        return TrainingReport(honest_losses=steps, **_losses(self._added(np.array([values.sum(), len(values)]))))

    def _added(self, sums):
        fading = math.exp(-sums[1] / self._settings.score_window)
        self._totals = {"recent": self._totals["recent"] * fading + sums, "overall": self._totals["overall"] + sums}
        return {"scores": sums, **self._totals}

    def choose_loop(self, sample, timed):
        return LoopChoice(False, "it is NumPy")


def _losses(spans):
    return {name: {"loss": total / rows} for name, (total, rows) in spans.items()}


class TallyTrainee(Trainee):
    def build(self):
        self._tally = self.job.builder.load(self.runner.folder)(**self.job.settings.model.options)
        return False

    def bind(self, fields, features, late):
        settings, size = self.job.settings.model, self._tally.size
        (label,) = settings.labels
        wanted = (
            Column("id", "int32", bounds=(0, size - 1), fill=settings.fill.get("id")),
            Column(label, "float32", (1,), fill=settings.fill.get(label)),
        )
        inputs, labels = {"id": TensorBinding(0, "int32", ())}, {"embedding": TensorBinding(1, "float32", (1,))}
        signature = Signature(wanted, inputs, "declared", labels, None, outputs=("embedding",))
        record = ModelRecord(
            fields=fields,
            fingerprint={"inputs": [["input 1", "id"]], "labels": [["label 1", label]]},
            layout=(
                Entry(key="tally", role="weight", holds=f"float32[{size}, 1]", name="tally"),
                Entry(key=OPTIMIZER, role="layer", holds="SGD", name="optimizer"),
            ),
        )
        return TallyLearner(self._tally, record, settings, self.ring), BoundModel(
            signature, record, "", {"embedding": 1}, ("loss",)
        )

    def warm_start(self, keras_file):
        raise NotImplementedError("Only Keras can read its files: use `models.tally`.")


class TallyTraining(Training):
    trainee = TallyTrainee

    def is_transient(self, error):
        return False


if __name__ == "__main__":
    from streamfit.cli.main import main

    with on_nodes():
        main()
