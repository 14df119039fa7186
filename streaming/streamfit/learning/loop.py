"""Runs many steps in one graph, and brings the nodes to one state at the end of a micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.allreduce import AllReduce, Contribution
from streamfit.learning.averaging import Averaging
from streamfit.learning.calibration import Calibration
from streamfit.learning.collectives import Group
from streamfit.learning.compiled import CompiledSteps, loss_totals
from streamfit.learning.fast_loop import FastLoop, Run, in_chunks
from streamfit.learning.guard import all_finite, either
from streamfit.learning.id_columns import IdColumns
from streamfit.learning.naming import seed_states
from streamfit.learning.objective import Share
from streamfit.learning.packing import Columns, column_specs, to_columns
from streamfit.learning.preprocessing import NotCompilableError
from streamfit.learning.steps import Steps
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.schema import Signature

Cut = Callable[[Columns], Columns]
"""Picks one step's rows."""
_SEED_STRIDE = 1_000_003


class Loop:
    """The graphs that train and score. All shapes are left open, so each is traced once."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        group: Group,
        batch_size: int,
        sync_every: int,
        tables: Sequence[SparseEmbedding],
        ids: IdColumns,
        calibration: Calibration,
        shares_steps: bool = False,
    ) -> None:
        """With `shares_steps`, a node alone makes its steps as it would among others."""
        self._model = model
        self._signature = signature
        self._group = group
        self._sync_every = sync_every
        self._averages = group.size > 1 and sync_every > 1
        self.shares_steps = shares_steps or (self.shares_work and not self._averages)
        self.usual_rows = -(-batch_size // group.size)
        self._sizes = sorted({max(batch_size // group.size, 1), self.usual_rows})
        self._specs = column_specs(signature)
        self._training_specs = [*self._specs, *ids.specs]
        self._steps = Steps(model, signature, ids, tables, calibration)
        self._calibration = calibration
        self._shared = AllReduce(self._steps, group) if self.shares_steps else None
        self._seeds = seed_states(model)
        self._graphs: dict[object, Any] = {}
        self._tables = tables
        drifting = (model.trainable_weights, tables) if self._averages else ((), ())
        self._averaging = Averaging(group, self._steps.dtype, *drifting)
        self.anchor, self.anchor_rows = self._averaging.anchor, self._averaging.anchor_rows
        with tf.device("CPU:0"):
            self._plain_steps = tf.Variable(0, dtype=tf.int64)
            self._tally = tf.Variable([0, 0, 0], dtype=tf.int64)  # rows learned, rows dropped, steps dropped
            self._averaged_at = tf.Variable(0, dtype=tf.int64)
        self._compiled_steps = 0
        self.begin = tf.function(self._begin, autograph=False)
        self.finish = tf.function(self._finish, autograph=False)
        self.reset_scores = tf.function(self._reset_scores, autograph=False)
        self.summed_scores = tf.function(self._summed_scores, autograph=False)

    @property
    def progress(self) -> int:
        """Counts every step since the node started. Another thread may read it during a run."""
        return int(self._plain_steps.numpy()) + self._compiled_steps

    @property
    def shares_work(self) -> bool:
        return self._group.size > 1

    @property
    def traces(self) -> int:
        return sum(graph.experimental_get_tracing_count() for graph in self._graphs.values())

    @property
    def xla_obstacle(self) -> str | None:
        """Why XLA cannot run this model's steps. Finding that out compiles them."""
        return self._compiled if isinstance(self._compiled, str) else None

    def trainer(self, xla: bool, check_every_step: bool) -> Run:
        """Gives the plain graph whatever `xla` says, if there is an obstacle or every step is to be checked.

        Unlike a scorer's, its rows end in those of `IdColumns`.
        """
        if not xla or check_every_step or isinstance(compiled := self._compiled, str):
            return self._fed(self.plain_graph(check_every_step))
        together = self._shared and self._fed(self._graph("xla", partial(self._train_together, compiled, False)))
        return partial(in_chunks, together or self._fast_loop, compiled.capacity)

    def scorer(self, in_training_mode: bool) -> Run:
        """It learns nothing, and needs no other node."""
        score = self._steps.score_in_training_mode if in_training_mode else self._steps.score_only
        run = partial(self._each_step, partial(self._alone, score), False)
        return self._fed(self._graph(("score", in_training_mode), run, self._specs))

    def plain_graph(self, check_every_step: bool) -> Any:
        if self._shared:
            return self._graph(check_every_step, partial(self._train_together, None, check_every_step))
        step = partial(self._alone, partial(self._steps.local_step, check_every_step=check_every_step))
        return self._graph(check_every_step, partial(self._each_step, step, self._averages))

    @cached_property
    def _compiled(self) -> CompiledSteps | str:
        try:
            return CompiledSteps(
                self._model, self._signature, self._training_specs, self._steps, self._sizes, self._shared
            )
        except NotCompilableError as error:
            return str(error)

    @cached_property
    def _fast_loop(self) -> Run:
        average = tf.function(lambda: self._average(self._tally[0]), autograph=False)

        def count(rows: int, steps: int, last: int) -> None:
            self._tally.assign_add(np.array([rows, 0, 0]), read_value=False)
            self._compiled_steps += steps
            if self._averages and steps and self._is_due(last):
                average()

        assert isinstance(self._compiled, CompiledSteps)
        average_every = self._sync_every if self._averages else None
        return FastLoop(self._compiled, self._fed(self.plain_graph(False)), count, average_every)

    def _fed(self, graph: Any) -> Run:
        specs = graph.input_signature[0]
        return lambda rows, step_plan, first: graph(to_columns(rows, specs), step_plan, first).numpy()

    def _graph(self, key: object, run: Callable[[Columns, Any, Any], Any], specs: list[Any] | None = None) -> Any:
        if key not in self._graphs:
            signature = [specs or self._training_specs, tf.TensorSpec([None, 4], tf.int32), tf.TensorSpec([], tf.int32)]
            self._graphs[key] = tf.function(lambda *each: run(*each), input_signature=signature, autograph=False)
        return self._graphs[key]

    def _alone(self, step: Callable[[Columns], Tensor], columns: Columns, cut: Cut, share: Share) -> Tensor:
        return tf.cond(share.fraction > 0, lambda: _traced(step)(cut(columns)), lambda: tf.constant(True))

    def _train_together(
        self, compiled: CompiledSteps | None, check_every_step: bool, columns: Columns, step_plan: Tensor, first: Tensor
    ) -> Tensor:
        shared = self._shared
        assert shared is not None
        prepared = compiled.preprocessing(columns) if compiled else []

        def contribute(cut: Cut, share: Share) -> Contribution:
            def plainly() -> Contribution:
                return _traced(shared.contribution)(cut(columns), share)

            if not compiled:
                return plainly()
            rows = cut(prepared)

            def with_xla(size: int) -> Contribution:
                # After `ensure_shape`, the graph optimizer would take this branch's condition to be always true.
                return compiled.contribution[size]([tf.reshape(each, [size, *each.shape[1:]]) for each in rows], share)

            branches = [(tf.shape(rows[0])[0] == size, partial(with_xla, size)) for size in compiled.sizes]
            found = tf.case(branches, partial(shared.no_contribution, finite=False))
            return tf.cond(found.finite, lambda: found, plainly)

        def step(_: Columns, cut: Cut, share: Share) -> Tensor:
            run = partial(shared.step, partial(contribute, cut, share), share, (compiled or shared).update)
            return self._steps.undone_unless_finite(run) if check_every_step else run()

        return self._each_step(step, False, columns, step_plan, first)

    def _each_step(
        self, step: Callable[..., Tensor], averages: bool, columns: Columns, step_plan: Tensor, first: Tensor
    ) -> Tensor:
        tracker = keras_compat.loss_tracker(self._model)

        def body(index: Tensor, tally: Tensor, totals: tf.TensorArray) -> tuple[Tensor, Tensor, tf.TensorArray]:
            start, rows, total, leads = tf.unstack(step_plan[index])
            share = Share(tf.cast(rows / total, tf.float32), tf.cast(leads, tf.float32))
            applied = step(columns, lambda tensors: [each[start : start + rows] for each in tensors], share)
            tally += tf.where(applied, [rows, 0, 0], [0, rows, leads])
            if averages:
                learned = self._tally[0] + tf.cast(tally[0], tf.int64)
                either(self._is_due(first + index), lambda: self._average(learned), lambda: None)
            self._plain_steps.assign_add(1)
            return index + 1, tally, totals.write(index, loss_totals(tracker))

        count, before = tf.shape(step_plan)[0], loss_totals(tracker)
        start = (tf.constant(0), tf.zeros([3], tf.int32), tf.TensorArray(before.dtype, count, element_shape=[2]))
        _, tally, totals = tf.while_loop(lambda index, *_: index < count, body, start, parallel_iterations=1)
        self._tally.assign_add(tf.cast(tally, tf.int64))
        running = tf.concat([[before], totals.stack()], 0)
        return running[1:] - running[:-1]

    def _is_due(self, step: Tensor) -> Tensor:
        return (step + 1) % self._sync_every == 0

    def _average(self, learned: Tensor) -> None:
        self._averaging.weights(self._averaging.share(learned - self._averaged_at))
        self._averaged_at.assign(learned)

    def _reset_scores(self) -> None:
        self._tally.assign([0, 0, 0])
        for metric in self._model.metrics:
            metric.reset_state()
        self._calibration.reset()

    def _summed_scores(self) -> list[Tensor]:
        """The tally and the variables of the metrics and the calibration, summed over the nodes."""
        sums = [self._tally.read_value(), *(each.value.read_value() for each in self._steps.scores)]
        return self._group.reduce(sums, tf.float64) if self.shares_work else sums

    def _begin(self) -> None:
        self._reset_scores()
        self._averaged_at.assign(0)
        for table in self._tables:
            table.begin_batch()
        self._shift_seeds(+1)

    def _finish(self) -> tuple[list[Tensor], Tensor]:
        """The summed scores, and whether the state is finite."""
        model = self._model
        self._shift_seeds(-1)
        if self.shares_work:
            self._reconcile()
        state = (*model.trainable_weights, *self._steps.statistics, *model.optimizer.variables)
        in_tables = {id(each) for table in self._tables for each in table.variables}
        values = [each.value for each in state if id(each) not in in_tables]
        values += (each for table in self._tables for each in table.touched_values())
        return self._summed_scores(), all_finite(values)

    def _reconcile(self) -> None:
        diverged = [*self._steps.statistics, *self._seeds]
        if self._averages:
            self._average(self._tally[0])
            diverged += self._model.optimizer.variables
        self._averaging.others(diverged, self._averaging.share(self._tally[0]))

    def _shift_seeds(self, direction: int) -> None:
        """Gives each node dropout masks of its own while it trains."""
        for seed in self._seeds if self._group.rank else ():
            seed.value.assign_add(tf.cast([direction * self._group.rank * _SEED_STRIDE, 0], seed.dtype))


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without AutoGraph, as in `fit`. Rewriting the step's source would take far longer than tracing it."""
    return tf.function(lambda *arguments: function(*arguments), autograph=False)
