"""Notices a model that does far worse than predicting the label's running mean, and goes on doing so."""

from __future__ import annotations

import math
from collections.abc import Sequence

from streamfit.store.watches import PATIENCE_STEPS, BaselineWatch

FACTOR = 3
_BLOCK_STEPS = 100
"""Steps are judged in blocks, so that the verdict does not depend on how the stream is cut into batches."""


def observe(
    watch: BaselineWatch | None, step_losses: Sequence[Sequence[float]], measured: Sequence[float] | None, window: int
) -> tuple[BaselineWatch | None, str]:
    """Takes each step's summed loss and rows, and the batch's baseline loss and floor. Also gives any warning.

    The warning comes when the model has become far worse, and again each time that has lasted twice as long.
    """
    batch_rows = math.fsum(rows for _, rows in step_losses)
    if not batch_rows or not measured:
        return watch, ""
    old = watch or BaselineWatch(loss=0)
    weight = old.rows * math.exp(-batch_rows / window) + batch_rows
    baseline = old.loss + (measured[0] - old.loss) * batch_rows / weight
    floor = old.floor + (measured[1] - old.floor) * batch_rows / weight
    (total, rows, steps), worse_steps, loss = old.pending, old.worse_steps, 0.0
    for step_total, step_rows in step_losses:
        total, rows, steps = total + step_total, rows + step_rows, steps + bool(step_rows)
        if steps >= _BLOCK_STEPS:
            loss = total / rows
            worse_steps = worse_steps + steps if loss - floor > FACTOR * (baseline - floor) > 0 else 0
            total, rows, steps = 0, 0, 0
    new = BaselineWatch(loss=baseline, floor=floor, rows=weight, pending=(total, rows, steps), worse_steps=worse_steps)
    if (worse_steps // PATIENCE_STEPS).bit_length() <= (old.worse_steps // PATIENCE_STEPS).bit_length():
        return new, ""
    return new, (
        f"the model has done far worse than predicting the label's running mean for {worse_steps:,} steps: its loss "
        f"is {loss:.4g}, and the mean's is {baseline:.4g}. Scale the inputs and the label, or change the learning rate."
    )
