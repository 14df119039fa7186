"""One node's copy of the model, and the life of a micro-batch on it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamfit.config.settings import ModelSettings
from streamfit.learning import state
from streamfit.learning.collectives import Group
from streamfit.learning.loop import Loop
from streamfit.learning.models import create_variables, refuse_hidden_randomness
from streamfit.learning.scores import Scores
from streamfit.learning.signature import Signature

_TRIAL_SECONDS = 0.1
_XLA_MUST_GAIN = 1.1


class Learner:
    def __init__(
        self, model: keras.Model, signature: Signature, settings: ModelSettings, group: Group, sync_every: int
    ) -> None:
        create_variables(model, signature)
        self.model = model
        self._signature = signature
        self._settings = settings
        self._loop = Loop(model, signature, group, settings.batch_size, sync_every)
        self._scores = Scores(model)
        self._built_rate = self._rate()
        self._checked_randomness = not settings.deterministic

    @property
    def progress(self) -> int:
        return int(self._loop.progress.numpy())

    @property
    def traces(self) -> int:
        return self._loop.traces

    def save(self) -> dict[str, bytes]:
        rate = {} if self._built_rate is None else {"built_learning_rate": self._built_rate}
        return state.save(self.model, {**self._scores.save(), **rate})

    def load(self, parts: Mapping[str, bytes]) -> None:
        saved = state.load(self.model, parts)
        self._scores.load(saved)
        # Whoever edits the rate in the builder means it to count.
        if self._built_rate is not None and saved.get("built_learning_rate") != self._built_rate:
            self.model.optimizer.learning_rate = self._built_rate

    def begin(self, xla: bool = False, careful: bool = False) -> None:
        """`careful` checks all state after each step, to find one that overflowed the optimizer."""
        self._graph = self._loop.graph(xla and not careful, careful)
        if not self._checked_randomness:
            refuse_hidden_randomness(self._graph)
            self._checked_randomness = True
        self._loop.begin()

    def train(self, columns: Sequence[np.ndarray], table: np.ndarray, first_step: int) -> None:
        self._graph(list(columns), table, first_step)

    def finish(self) -> dict[str, Any]:
        tally, sums, finite = self._loop.finish()
        trained, skipped, dropped_steps = map(int, tally.numpy())
        scores, overall = self._scores.add(sums)
        return {
            "trained": trained,
            "skipped": skipped,
            "dropped_steps": dropped_steps,
            "finite": bool(finite),
            "scores": scores if trained else {},
            "overall": overall,
        }

    def xla_is_faster(self, columns: Sequence[np.ndarray]) -> bool:
        """Times both ways on one minibatch, with no other node, and puts the state back."""
        if any(column.dtype == "string" for column in self._signature.columns):
            return False
        loop = self._loop
        if loop.shares_work:
            loop = Loop(self.model, self._signature, Group(), loop.usual_rows, 1)
        rows = [np.resize(column, (loop.usual_rows, *column.shape[1:])) for column in columns]
        before = self.save()
        try:
            plain = _seconds_per_step(loop.graph(False, False), rows)
            try:
                return _seconds_per_step(loop.graph(True, False), rows) * _XLA_MUST_GAIN < plain
            except (tf.errors.OpError, ValueError, TypeError):  # it has an op that XLA lacks
                return False
        finally:
            self.load(before)

    def _rate(self) -> np.ndarray | None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        rate = optimizer._learning_rate
        return np.asarray(rate.numpy()) if isinstance(rate, keras.Variable) else None


def _seconds_per_step(graph: Any, rows: list[np.ndarray]) -> float:
    def run(steps: int) -> float:
        table = np.tile(np.array([0, len(rows[0]), len(rows[0]), 1], np.int32), (steps, 1))
        started = time.perf_counter()
        graph(rows, table, 0)
        return (time.perf_counter() - started) / steps

    run(1)  # traces and compiles
    steps = int(np.clip(_TRIAL_SECONDS / 3 / run(2), 1, 200))
    return min(run(steps) for _ in range(3))
