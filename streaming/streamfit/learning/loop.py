"""Runs many steps in one graph, and brings the nodes to one state at the end of a micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from streamfit.learning import Tensor, keras_compat
from streamfit.learning.averaging import Averaging
from streamfit.learning.collectives import Group
from streamfit.learning.guard import all_finite, either
from streamfit.learning.naming import seed_states
from streamfit.learning.objective import Share
from streamfit.learning.packing import Columns, blank_rows, column_specs
from streamfit.learning.steps import Steps
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.schema import Signature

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
    ) -> None:
        self._model = model
        self._group = group
        self._sync_every = sync_every
        self._averages = group.size > 1 and sync_every > 1
        self.usual_rows = -(-batch_size // group.size)
        self._specs = column_specs(signature)
        self._steps = Steps(model, signature, group, blank_rows(signature, 2), tables)
        self._seeds = seed_states(model)
        self._graphs: dict[object, Any] = {}
        self._tables = tables
        drifting = (model.trainable_weights, tables) if self._averages else ((), ())
        self._averaging = Averaging(group, self._steps.dtype, *drifting)
        self.anchor = self._averaging.anchor
        with tf.device("CPU:0"):
            self.progress = tf.Variable(0, dtype=tf.int64)
            """Counts every step since the node started. Another thread may read it during a run."""
            self._tally = tf.Variable([0, 0, 0], dtype=tf.int64)  # rows learned, rows dropped, steps dropped
            self._averaged_at = tf.Variable(0, dtype=tf.int64)
        self.begin = tf.function(self._begin, autograph=False)
        self.finish = tf.function(self._finish, autograph=False)
        self.reset_scores = tf.function(self._reset_scores, autograph=False)
        self.summed_scores = tf.function(self._summed_scores, autograph=False)

    @property
    def shares_work(self) -> bool:
        return self._group.size > 1

    @property
    def shares_steps(self) -> bool:
        return self.shares_work and not self._averages

    @property
    def traces(self) -> int:
        return sum(graph.experimental_get_tracing_count() for graph in self._graphs.values())

    def graph(self, xla: bool, check_every_step: bool) -> Any:
        """Returns a graph that takes the columns, a step plan (see `Schedule`) and the first step's number.

        It gives each step's loss times this node's rows, and those rows: zeros for a step that was dropped.
        """
        return self._graph((xla, check_every_step), partial(self._train, xla=xla, check_every_step=check_every_step))

    def scoring_graph(self, in_training_mode: bool) -> Any:
        """The same, but it learns nothing and needs no other node."""
        return self._graph(
            in_training_mode,
            partial(self._score, self._steps.score_in_training_mode if in_training_mode else self._steps.score_only),
        )

    def _graph(self, key: object, run: Callable[[Columns, Any, Any], Any]) -> Any:
        if key not in self._graphs:
            signature = [self._specs, tf.TensorSpec([None, 4], tf.int32), tf.TensorSpec([], tf.int32)]
            self._graphs[key] = tf.function(lambda *each: run(*each), input_signature=signature, autograph=False)
        return self._graphs[key]

    def _train(self, columns: Columns, step_plan: Tensor, first: Tensor, xla: bool, check_every_step: bool) -> Tensor:
        speed_up = self._compiled if xla else _traced

        def step(mine: Columns, rows: Tensor, total: Tensor, leads: Tensor) -> Tensor:
            if self.shares_steps:
                share = Share(tf.cast(rows / total, tf.float32), tf.cast(leads, tf.float32))
                return self._steps.allreduce_step(mine, share, check_every_step, speed_up)
            local_step = speed_up(partial(self._steps.local_step, check_every_step=check_every_step))
            return tf.cond(rows > 0, lambda: local_step(mine), lambda: tf.constant(True))

        def average_if_due(index: Tensor, learned: Tensor) -> None:
            due = (first + index + 1) % self._sync_every == 0
            either(due, lambda: self._average(self._tally[0] + tf.cast(learned, tf.int64)), lambda: None)

        return self._each_step(columns, step_plan, step, average_if_due if self._averages else None)

    def _score(self, score: Callable[[Columns], Any], columns: Columns, step_plan: Tensor, _: Tensor) -> Tensor:
        def step(mine: Columns, rows: Tensor, *_: Tensor) -> Tensor:
            return tf.cond(rows > 0, lambda: _traced(score)(mine), lambda: tf.constant(True))

        return self._each_step(columns, step_plan, step, None)

    def _each_step(
        self, columns: Columns, step_plan: Tensor, step: Callable[..., Any], then: Callable[..., None] | None
    ) -> Tensor:
        tracker = keras_compat.loss_tracker(self._model)

        def tracked() -> Tensor:
            return tf.stack([tracker.total.value.read_value(), tracker.count.value.read_value()])

        def body(index: Tensor, tally: Tensor, totals: tf.TensorArray) -> tuple[Tensor, Tensor, tf.TensorArray]:
            start, rows, total, leads = tf.unstack(step_plan[index])
            applied = step([column[start : start + rows] for column in columns], rows, total, leads)
            tally += tf.where(applied, [rows, 0, 0], [0, rows, leads])
            if then:
                then(index, tally[0])
            self.progress.assign_add(1)
            return index + 1, tally, totals.write(index, tracked())

        count, before = tf.shape(step_plan)[0], tracked()
        start = (tf.constant(0), tf.zeros([3], tf.int32), tf.TensorArray(before.dtype, count, element_shape=[2]))
        _, tally, totals = tf.while_loop(lambda index, *_: index < count, body, start, parallel_iterations=1)
        self._tally.assign_add(tf.cast(tally, tf.int64))
        running = tf.concat([[before], totals.stack()], 0)
        return running[1:] - running[:-1]

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """XLA compiles again for each shape, so it gets only the minibatches of the usual size."""
        plain, compiled = _traced(function), _traced(function, jit_compile=True)

        def choose(columns: Columns, *rest: Any) -> Any:
            def usual() -> Tensor:
                # After `ensure_shape`, the graph optimizer would take this branch's condition to be always true.
                return compiled([tf.reshape(each, [self.usual_rows, *each.shape[1:]]) for each in columns], *rest)

            return tf.cond(tf.shape(columns[0])[0] == self.usual_rows, usual, lambda: plain(columns, *rest))

        return choose

    def _average(self, learned: Tensor) -> None:
        self._averaging.weights(self._averaging.share(learned - self._averaged_at))
        self._averaged_at.assign(learned)

    def _reset_scores(self) -> None:
        self._tally.assign([0, 0, 0])
        for metric in self._model.metrics:
            metric.reset_state()

    def _summed_scores(self) -> list[Tensor]:
        """The tally and the metrics' variables, summed over the nodes."""
        sums = [self._tally.read_value(), *(each.value.read_value() for each in self._model.metrics_variables)]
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


def _traced(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Without AutoGraph, as in `fit`. Rewriting the step's source would take far longer than tracing it."""
    return tf.function(lambda *arguments: function(*arguments), autograph=False, **options)
