"""One node's copy of the model, and the life of a micro-batch on it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.config.settings import ModelSettings
from streamfit.learning import state
from streamfit.learning.baseline import Baseline
from streamfit.learning.collectives import Group
from streamfit.learning.loop import Loop
from streamfit.learning.models import create_variables, refuse_hidden_randomness
from streamfit.learning.objective import is_summed
from streamfit.learning.packing import column_specs
from streamfit.learning.scores import Scores
from streamfit.learning.tables import find_tables
from streamfit.protocol.schema import Signature
from streamfit.protocol.training import BaselineLoss, StepLoss, TrainingReport
from streamfit.store.deltas import delta_name

_TRIAL_SECONDS = 0.15
_TRIAL_ROUNDS = 5
_XLA_MUST_GAIN = 1.1


class Learner:
    def __init__(
        self, model: keras.Model, signature: Signature, settings: ModelSettings, group: Group, sync_every: int
    ) -> None:
        create_variables(model, signature)
        self.model = model
        self._signature = signature
        self._settings = settings
        self._tables = find_tables(model, settings.lazy_adam)
        # XLA would copy a large table at each step, and compile again for each length of list.
        self._suits_xla = not self._tables and not signature.ragged
        self._dtypes = [spec.dtype for spec in column_specs(signature)]
        self._loop = Loop(model, signature, group, settings.batch_size, sync_every, self._tables)
        self._scores = Scores(model, settings.score_window)
        self._baseline = Baseline(model, signature, settings.batch_size)
        self._is_summed = is_summed(model)
        self._built_rate = self._rate()
        self._checked_randomness = not settings.deterministic

    @property
    def progress(self) -> int:
        return int(self._loop.progress.numpy())

    @property
    def traces(self) -> int:
        return self._loop.traces

    def save(self, delta: int | None = None) -> dict[str, bytes]:
        """As that delta, if it is under half the size of the tables."""
        changes = {key: each for table in self._tables if delta for key, each in table.changes().items()}
        whole = sum(math.prod(each.shape) for table in self._tables for each in table.variables)
        if 2 * sum(values.size for _, values in changes.values()) >= whole:
            changes = {}
        rate = {} if self._built_rate is None else {"built_learning_rate": self._built_rate}
        parts = state.save(self.model, {**self._scores.save(), **rate}, changes)
        return {delta_name(kind, delta): data for kind, data in parts.items()} if delta and changes else parts

    def load(self, parts: Mapping[str, bytes]) -> None:
        saved = state.load(self.model, parts)
        self._scores.load(saved)
        self._loop.anchor()
        # Whoever edits the rate in the builder means it to count.
        if self._built_rate is not None and saved.get("built_learning_rate") != self._built_rate:
            self.model.optimizer.learning_rate = self._built_rate

    def begin(self, xla: bool = False, check_every_step: bool = False) -> None:
        """`check_every_step` checks all state after each step, to find one that overflowed the optimizer."""
        self._graph = self._loop.graph(xla and not check_every_step and self._suits_xla, check_every_step)
        if not self._checked_randomness:
            refuse_hidden_randomness(self._graph)
            self._checked_randomness = True
        self._loop.begin()
        self._baseline.begin()
        self._learns = True
        self._losses: list[np.ndarray] = []

    def begin_scoring(self, rehearsal: bool) -> None:
        self._graph = self._loop.scoring_graph(rehearsal)
        self._loop.reset_scores()
        self._learns, self._losses = False, []

    def run(self, columns: Sequence[np.ndarray], table: np.ndarray, first_step: int) -> None:
        losses = self._graph(self._tensors(columns), table, first_step).numpy().astype(np.float64)
        if self._learns:
            self._baseline.add(columns)
        if self._is_summed:  # as for a whole minibatch, so that steps can be compared
            covered = table[:, 2 if self._learns and self._loop.shares_steps else 1]
            losses[:, 0] *= self._settings.batch_size / np.maximum(covered, 1)
        self._losses.append(np.where(np.isfinite(losses).all(axis=1, keepdims=True), losses, 0))

    def finish(self) -> TrainingReport:
        """Every node gives the same, but for `step_losses`, which the driver adds up, and `baseline`."""
        (tally, *sums), finite = self._loop.finish() if self._learns else (self._loop.summed_scores(), True)
        trained, skipped, dropped_steps = map(int, tally.numpy())
        scores = self._scores.add(sums, trained) if self._learns else {"scores": self._scores.of(sums)}
        baseline = self._baseline.finish() if self._learns else None
        report = TrainingReport(
            trained=trained,
            skipped=skipped,
            dropped_steps=dropped_steps,
            finite=bool(finite),
            baseline=BaselineLoss(*baseline) if baseline else None,
            metric_names=tuple(self._scores.names),
            step_losses=[StepLoss(*step) for run in self._losses for step in run.tolist()],
        )
        return replace(report, **scores) if trained else report  # type: ignore[arg-type]

    def xla_is_faster(self, columns: Sequence[np.ndarray]) -> bool:
        """Times both ways on one minibatch, with no other node, and puts the state back."""
        if not self._suits_xla or any(column.dtype == "string" for column in self._signature.columns):
            return False
        loop = self._loop
        if loop.shares_work:
            loop = Loop(self.model, self._signature, Group(), loop.usual_rows, 1, ())
        rows = self._tensors([np.resize(column, (loop.usual_rows, *column.shape[1:])) for column in columns])
        before = self.save()
        try:
            plain = _step_timer(loop.graph(False, False), rows)
            try:
                compiled = _step_timer(loop.graph(True, False), rows)
            except (tf.errors.OpError, ValueError, TypeError):  # it has an op that XLA lacks
                return False
            # In turn, since Spark may be reading on the same cores.
            without_xla, with_xla = np.min([(plain(), compiled()) for _ in range(_TRIAL_ROUNDS)], axis=0)
            return bool(with_xla * _XLA_MUST_GAIN < without_xla)
        finally:
            self.load(before)

    def _tensors(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        pairs = zip(arrays, self._dtypes, strict=True)
        return [tf.cast(array, dtype) if array.dtype == np.uint8 else array for array, dtype in pairs]

    def _rate(self) -> np.ndarray | None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        rate = optimizer._learning_rate
        return np.asarray(rate.numpy()) if isinstance(rate, keras.Variable) else None


def _step_timer(graph: Any, rows: list[Any]) -> Callable[[], float]:
    def run(steps: int) -> float:
        table = np.tile(np.array([0, len(rows[0]), len(rows[0]), 1], np.int32), (steps, 1))
        started = time.perf_counter()
        graph(rows, table, 0)
        return (time.perf_counter() - started) / steps

    run(1)  # traces and compiles
    return partial(run, int(np.clip(_TRIAL_SECONDS / _TRIAL_ROUNDS / run(2), 1, 200)))
