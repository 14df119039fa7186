"""Chooses between the XLA loop and the plain graph."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import keras
import numpy as np

from streamfit.config.settings import ModelSettings
from streamfit.learning import keras_compat
from streamfit.learning.fast_loop import Run
from streamfit.learning.guard import SavedValues
from streamfit.learning.loop import Loop
from streamfit.learning.tables import SparseEmbedding
from streamfit.protocol.arrays import Rows
from streamfit.protocol.training import LoopChoice

_CALL_SECONDS = 0.05
"""A timed call is at least this long, if it can be. In a short one, the call's cost would hide the steps'."""
_TRIAL_ROUNDS = 4
_MOST_STEPS = 64
_MOST_ROWS = 8192
_XLA_MUST_GAIN = 1.1
_MOST_STATE_BYTES = 256 << 20
"""A trial needs a copy of the state, to put back afterwards."""


def choose_untimed(
    model: keras.Model, settings: ModelSettings, state: Sequence[keras.Variable], timed: bool | None, has_rows: bool
) -> LoopChoice | None:
    """The choice for a model that XLA can compile, or None if both ways are to be timed."""
    if settings.xla is True:
        return LoopChoice(True, "`xla` is true")
    if settings.deterministic:
        why_not_timed = "`deterministic` rules out a timed trial"
    elif timed is not None:
        return LoopChoice(timed, "that was faster in this job's timed trial", is_timed=True)
    elif sum(math.prod(each.shape) * each.value.dtype.size for each in state) > _MOST_STATE_BYTES:
        why_not_timed = "it is too large to copy for a timed trial"
    elif not has_rows:
        why_not_timed = "there are no rows yet for a timed trial"
    else:
        return None
    if any("Conv" in type(layer).__name__ for layer in keras_compat.all_layers(model)[1:]):
        return LoopChoice(False, f"the model has convolutions, which XLA tends to slow, and {why_not_timed}")
    return LoopChoice(True, f"the model has no convolutions, and {why_not_timed}")


def choose_timed(
    loop: Loop, sample: Rows, state: Sequence[keras.Variable], tables: Sequence[SparseEmbedding]
) -> LoopChoice:
    """Times both ways on the sample, with a loop that needs no other node, and puts the state back."""
    before, marks = SavedValues(state), [(table, table.marks.read_value()) for table in tables]
    try:
        timers = [_step_timer(loop.trainer(xla, False), sample, loop.usual_rows) for xla in (False, True)]
        # In turn, since Spark may be reading on the same cores.
        plain, compiled = np.min([[timer() for timer in timers] for _ in range(_TRIAL_ROUNDS)], axis=0)
    finally:
        before.restore()
        for table, saved in marks:
            table.marks.assign(saved)
    reason = f"a step took {1000 * compiled:.3g} ms with XLA, and {1000 * plain:.3g} ms without"
    return LoopChoice(bool(compiled * _XLA_MUST_GAIN < plain), reason, is_timed=True)


def _step_timer(run: Run, sample: Rows, size: int) -> Callable[[], float]:
    def seconds_a_step(steps: int) -> float:
        rows = [each[np.arange(steps * size) % len(each)] for each in sample]
        step_plan = np.array([[step * size, size, size, 1] for step in range(steps)], np.int32)
        started = time.perf_counter()
        run(rows, step_plan, 0)
        return (time.perf_counter() - started) / steps

    seconds_a_step(1)  # traces
    steps = 1
    while steps < _MOST_STEPS and steps * size < _MOST_ROWS and steps * seconds_a_step(steps) < _CALL_SECONDS:
        steps *= 4
    return partial(seconds_a_step, steps)
