"""One node's copy of the model, and the life of a micro-batch on it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from streamfit.config.settings import ModelSettings
from streamfit.learning import keras_compat
from streamfit.learning.assessment import Assessment
from streamfit.learning.baseline import Baseline
from streamfit.learning.calibration import Calibration
from streamfit.learning.collectives import Group
from streamfit.learning.guard import SavedValues
from streamfit.learning.id_columns import IdColumns
from streamfit.learning.id_tables import IdTables
from streamfit.learning.loop import Loop
from streamfit.learning.migration import axes
from streamfit.learning.models import create_variables, refuse_hidden_randomness
from streamfit.learning.naming import inner_optimizer
from streamfit.learning.objective import is_summed
from streamfit.learning.outputs import scored_outputs
from streamfit.learning.scores import Scores
from streamfit.learning.state import Arrays, ModelState
from streamfit.learning.tables import find_tables
from streamfit.learning.trial import choose_timed, choose_untimed
from streamfit.protocol.arrays import Rows
from streamfit.protocol.features import Features
from streamfit.protocol.migration import MigrationPlan
from streamfit.protocol.schema import Fields, Signature
from streamfit.protocol.training import BaselineLoss, LoopChoice, Predicted, StepLoss, TrainingReport
from streamfit.store.deltas import MOST_SHARE, delta_name
from streamfit.store.manifest import ModelRecord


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
        features: Features | None = None,
    ) -> None:
        create_variables(model, signature)
        self.model = model
        self._signature = signature
        self._settings = settings
        self._tables = find_tables(model, settings.lazy_adam)
        self._id_columns = IdColumns(model, signature)
        self.outputs = outputs = scored_outputs(model, signature)
        self._calibration = Calibration(model, outputs, settings.score_window)
        self._loop_parts = (self._tables, self._id_columns, self._calibration)
        self._loop = Loop(model, signature, group, settings.batch_size, sync_every, *self._loop_parts)
        self._ids = IdTables(model, self._id_columns, group, self._tables, self._loop.anchor_rows)
        self._scores = Scores(model, settings.score_window)
        self._baseline = Baseline(model, signature, outputs, settings.batch_size)
        self._assessment = Assessment(model, signature, outputs, settings, self._scores, self._calibration)
        self.predict, self.widths = self._assessment.predict, self._assessment.widths
        self.metric_names = tuple(sorted({*self._scores.names, *self._calibration.names}))
        self._is_summed = is_summed(model)
        self._state = ModelState(model, signature, fields, features)
        self.record = self._state.record
        self._has_saved_keys = True
        """Whether the last state that was loaded or frozen has this model's keys, as the base of a delta must."""
        self._saved_axes = np.empty(0)
        self._before_scoring = SavedValues(())
        rate = keras_compat.rate_variable(inner_optimizer(model.optimizer))
        self._built_rate = None if rate is None else np.asarray(rate.numpy())
        self._checked_randomness = not settings.deterministic

    @property
    def progress(self) -> int:
        return self._loop.progress + self._assessment.progress

    @property
    def traces(self) -> int:
        return self._loop.traces

    def freeze(self, delta: int | None = None) -> dict[str, dict[str, np.ndarray]]:
        """Returns the state to commit, by part. With a number it is that delta, unless that would save little."""
        stored_axes = self._state.stored_axes
        is_on_base = self._has_saved_keys and np.array_equal(self._saved_axes, stored_axes)
        unsaved = self._unsaved() if delta and is_on_base else []
        changed = sum(len(rows) * (1 + each.shape[1]) for each, rows in unsaved)
        if changed >= MOST_SHARE * sum(math.prod(each.shape) for each, _ in unsaved):
            unsaved = []
        parts = self._parts({id(each): rows for each, rows in unsaved})
        parts["training"] |= axes.as_delta(stored_axes) if unsaved else {}
        self._mark_saved(has_saved_keys=True)
        self._saved_axes = stored_axes
        return {delta_name(kind, delta): arrays for kind, arrays in parts.items()} if delta and unsaved else parts

    def load(self, saved: ModelRecord, arrays: Arrays) -> None:
        """Replaces all state, or raises ConfigError if the saved model is another."""
        self._before_scoring = SavedValues(())
        self._mark_saved(self._state.load(saved, arrays))
        self._saved_axes = arrays.get(axes.KEY, np.empty(0))
        self._take_up(saved, arrays)

    def state(self) -> Arrays:
        """All of it, as `load` and `migrate` take it. Unlike `freeze`, it has no bearing on the next delta."""
        return {key: array for part in self._parts({}).values() for key, array in part.items()}

    def migrate(self, saved: ModelRecord, arrays: Arrays) -> MigrationPlan:
        """Takes what matches of another model's state. This one must not have trained."""
        plan = self._state.migrate(saved, arrays)
        self._mark_saved(has_saved_keys=False)
        self._take_up(saved, arrays)
        return plan

    def _parts(self, rows: Mapping[int, Any]) -> dict[str, dict[str, np.ndarray]]:
        parts = self._state.freeze(rows)
        parts["training"] |= self._scores.save() | self._calibration.totals.save() | self._assessment.totals.save()
        parts["training"][axes.KEY] = self._state.stored_axes
        if self._built_rate is not None:
            parts["training"]["built_learning_rate"] = self._built_rate
        return parts

    def _take_up(self, saved: ModelRecord, arrays: Arrays) -> None:
        """Goes on from a state that the variables have just been given."""
        self._scores.load(arrays, by_position=not saved.layout)
        self._calibration.totals.load(arrays)
        self._assessment.totals.load(arrays)
        self._loop.anchor()
        # Whoever edits the rate in the builder means it to count.
        if self._built_rate is not None and arrays.get("built_learning_rate") != self._built_rate:
            self.model.optimizer.learning_rate = self._built_rate

    def begin(self, xla: bool = False, check_every_step: bool = False) -> None:
        """Starts a micro-batch. `check_every_step` finds a step that overflowed the optimizer, at a cost."""
        self._undo_scoring()
        self._run = self._loop.trainer(xla, check_every_step)
        if not self._checked_randomness:
            refuse_hidden_randomness(self._loop.plain_graph(check_every_step))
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
        self._run = self._loop.scorer(in_training_mode)
        self._loop.reset_scores()
        self._learns, self._losses = False, []

    def run(self, columns: Rows, step_plan: np.ndarray, first_step: int) -> None:
        """Makes the steps that `Schedule` has planned on these rows."""
        run = partial(self._ids.train, self._run) if self._learns else self._run
        losses = run(columns, step_plan, first_step).astype(np.float64)
        if self._learns:
            self._baseline.add(columns)
        if self._is_summed:  # as for a whole minibatch, so that steps can be compared
            covered = step_plan[:, 2 if self._learns and self._loop.shares_steps else 1]
            losses[:, 0] *= self._settings.batch_size / np.maximum(covered, 1)
        self._losses.append(np.where(np.isfinite(losses).all(axis=1, keepdims=True), losses, 0))

    def finish(self, adds_to_scores: bool = True) -> TrainingReport:
        """Ends a micro-batch. Every node reports the same, but for `step_losses` and `baseline`."""
        self._undo_scoring()
        (tally, *sums), finite = self._loop.finish() if self._learns else (self._loop.summed_scores(), True)
        trained, skipped, dropped_steps = map(int, tally.numpy())
        count = len(sums) - len(self._calibration.variables)
        scores: dict[str, Any] = {}
        if not self._learns:
            scores = {"scores": self._calibration.of(sums[count:]) | self._scores.of(sums[:count])}
        elif adds_to_scores:
            calibrations, scores["label_counts"] = self._calibration.add(sums[count:], trained)
            scores |= {
                span: calibrations[span] | each for span, each in self._scores.add(sums[:count], trained).items()
            }
        baseline = self._baseline.finish() if self._learns else None
        report = TrainingReport(
            trained=trained,
            skipped=skipped,
            dropped_steps=dropped_steps,
            finite=bool(finite),
            baseline=BaselineLoss(*baseline) if baseline else None,
            id_tables=self._ids.totals(),
            metric_names=self.metric_names,
            step_losses=[StepLoss(*step) for run in self._losses for step in run.tolist()],
        )
        return replace(report, **scores) if trained else report

    def assess(self, predicted: Mapping[str, Predicted]) -> TrainingReport:
        """Adds predictions that `predict` made earlier to the scores."""
        return self._assessment.assess(predicted)

    def choose_loop(self, sample: Rows, timed: bool | None) -> LoopChoice:
        """Says whether to train with XLA, and why. It needs no other node, and leaves the state as it is."""
        self._undo_scoring()
        state = list(self._state.variables.values())
        choice = choose_untimed(self.model, self._settings, state, timed, has_rows=len(sample[0]) > 0)
        if (not choice or choice.xla) and (obstacle := self._loop.xla_obstacle):
            return LoopChoice(False, obstacle)
        if choice:
            return choice
        loop = self._loop
        if loop.shares_work:
            loop = Loop(self.model, self._signature, Group(), loop.usual_rows, 1, *self._loop_parts, loop.shares_steps)
        return choose_timed(loop, self._ids.looked_up(sample), state, self._tables)

    def _unsaved(self) -> list[tuple[Any, Any]]:
        """Each variable or array that is committed by the row, with the rows that have changed."""
        by_table = [(table.variables, table.unsaved()) for table in self._tables]
        unsaved = [(each, rows) for variables, rows in by_table for each in variables]
        return unsaved + [(each.entries, np.flatnonzero(each.unsaved).astype(np.int32)) for each in self._ids.maps]

    def _mark_saved(self, has_saved_keys: bool) -> None:
        self._has_saved_keys = has_saved_keys
        for table in self._tables:
            table.mark_saved()
        for each in self._ids.maps:
            each.unsaved[:] = False

    def _undo_scoring(self) -> None:
        self._before_scoring.restore()
        self._before_scoring = SavedValues(())
