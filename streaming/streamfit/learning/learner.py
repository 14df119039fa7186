"""One node's copy of the model, and the life of a micro-batch on it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.config.settings import ModelSettings
from streamfit.learning import Tensor, keras_compat
from streamfit.learning.baseline import Baseline
from streamfit.learning.collectives import Group
from streamfit.learning.guard import SavedValues
from streamfit.learning.loop import Loop
from streamfit.learning.models import create_variables, refuse_hidden_randomness
from streamfit.learning.naming import inner_optimizer
from streamfit.learning.objective import is_summed
from streamfit.learning.packing import column_specs
from streamfit.learning.scores import Scores
from streamfit.learning.state import Arrays, ModelState
from streamfit.learning.tables import find_tables
from streamfit.protocol.schema import Fields, Signature
from streamfit.protocol.training import BaselineLoss, StepLoss, TrainingReport
from streamfit.store.deltas import MOST_SHARE, delta_name
from streamfit.store.manifest import ModelRecord

_TRIAL_SECONDS = 0.15
_TRIAL_ROUNDS = 5
_XLA_MUST_GAIN = 1.1


class Learner:
    """Trains and scores one node's copy of the model, and saves and restores its state."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        fields: Fields,
        settings: ModelSettings,
        group: Group,
        sync_every: int,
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
        self._state = ModelState(model, signature, fields)
        self.record = self._state.record
        self._has_saved_keys = True
        """Whether the last state that was loaded or frozen has this model's keys, as the base of a delta must."""
        self._before_scoring = SavedValues(())
        rate = keras_compat.rate_variable(inner_optimizer(model.optimizer))
        self._built_rate = None if rate is None else np.asarray(rate.numpy())
        self._checked_randomness = not settings.deterministic

    @property
    def progress(self) -> int:
        return int(self._loop.progress.numpy())

    @property
    def traces(self) -> int:
        return self._loop.traces

    def freeze(self, delta: int | None = None) -> dict[str, dict[str, np.ndarray]]:
        """Returns the state to commit, by part. With a number it is that delta, unless that would save little."""
        unsaved = [(table, table.unsaved()) for table in self._tables if delta and self._has_saved_keys]
        changed = sum(len(rows) * (1 + each.shape[1]) for table, rows in unsaved for each in table.variables)
        if changed >= MOST_SHARE * sum(math.prod(each.shape) for table in self._tables for each in table.variables):
            unsaved = []
        parts = self._state.freeze({id(each): rows for table, rows in unsaved for each in table.variables})
        parts["training"] |= self._scores.save()
        if self._built_rate is not None:
            parts["training"]["built_learning_rate"] = self._built_rate
        self._mark_saved(has_saved_keys=True)
        return {delta_name(kind, delta): arrays for kind, arrays in parts.items()} if delta and unsaved else parts

    def load(self, saved: ModelRecord, arrays: Arrays) -> None:
        """Replaces all state, or raises ConfigError if the saved model is another."""
        self._before_scoring = SavedValues(())
        self._mark_saved(self._state.load(saved, arrays))
        self._scores.load(arrays, by_position=not saved.layout)
        self._loop.anchor()
        # Whoever edits the rate in the builder means it to count.
        if self._built_rate is not None and arrays.get("built_learning_rate") != self._built_rate:
            self.model.optimizer.learning_rate = self._built_rate

    def begin(self, xla: bool = False, check_every_step: bool = False) -> None:
        """Starts a micro-batch. `check_every_step` finds a step that overflowed the optimizer, at a cost."""
        self._undo_scoring()
        self._graph = self._loop.graph(xla and not check_every_step and self._suits_xla, check_every_step)
        if not self._checked_randomness:
            refuse_hidden_randomness(self._graph)
            self._checked_randomness = True
        self._loop.begin()
        self._baseline.begin()
        self._learns = True
        self._losses: list[np.ndarray] = []

    def begin_scoring(self, in_training_mode: bool) -> None:
        """Starts a micro-batch that is only scored. `finish` undoes whatever the model does to itself meanwhile."""
        self._undo_scoring()
        in_tables = {id(each) for table in self._tables for each in table.variables}  # reading those would copy them
        self._before_scoring = SavedValues(
            [each for each in self._state.variables.values() if id(each) not in in_tables]
        )
        self._graph = self._loop.scoring_graph(in_training_mode)
        self._loop.reset_scores()
        self._learns, self._losses = False, []

    def run(self, columns: Sequence[np.ndarray], step_plan: np.ndarray, first_step: int) -> None:
        """Makes the steps that `Schedule` has planned on these rows."""
        losses = self._graph(self._tensors(columns), step_plan, first_step).numpy().astype(np.float64)
        if self._learns:
            self._baseline.add(columns)
        if self._is_summed:  # as for a whole minibatch, so that steps can be compared
            covered = step_plan[:, 2 if self._learns and self._loop.shares_steps else 1]
            losses[:, 0] *= self._settings.batch_size / np.maximum(covered, 1)
        self._losses.append(np.where(np.isfinite(losses).all(axis=1, keepdims=True), losses, 0))

    def finish(self) -> TrainingReport:
        """Ends a micro-batch. Every node reports the same, but for `step_losses` and `baseline`."""
        self._undo_scoring()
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
        self._undo_scoring()
        before = SavedValues(list(self._state.variables.values()))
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
            before.restore()

    def _tensors(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        pairs = zip(arrays, self._dtypes, strict=True)
        return [tf.cast(array, dtype) if array.dtype == np.uint8 else array for array, dtype in pairs]

    def _mark_saved(self, has_saved_keys: bool) -> None:
        self._has_saved_keys = has_saved_keys
        for table in self._tables:
            table.mark_saved()

    def _undo_scoring(self) -> None:
        self._before_scoring.restore()
        self._before_scoring = SavedValues(())


def _step_timer(graph: Any, rows: list[Tensor]) -> Callable[[], float]:
    def run(steps: int) -> float:
        step_plan = np.tile(np.array([0, len(rows[0]), len(rows[0]), 1], np.int32), (steps, 1))
        started = time.perf_counter()
        graph(rows, step_plan, 0)
        return (time.perf_counter() - started) / steps

    run(1)  # traces and compiles
    return partial(run, int(np.clip(_TRIAL_SECONDS / _TRIAL_ROUNDS / run(2), 1, 200)))
