"""Holds back a micro-batch whose loss before training is far above the recent level, but not for ever."""

from __future__ import annotations

import math
from typing import NamedTuple

from streamfit.config.settings import ModelSettings
from streamfit.protocol.training import TrainingReport
from streamfit.store.watches import LossLevel

_CHANCE_DEVIATIONS = 4
"""A few rows can have a high loss by chance."""
_RELIEF_PER_PATIENCE = 0.5
"""How far the pressure fades over `spike_patience` good batches. A change in every second batch still gets through."""


class Verdict(NamedTuple):
    """Whether the spike guard holds a batch back, and the loss level after it."""

    level: LossLevel | None
    holds: bool = False
    reason: str = ""


def judge(level: LossLevel | None, report: TrainingReport | None, settings: ModelSettings) -> Verdict:
    if not settings.spike_factor:
        return Verdict(None)
    total, rows = map(math.fsum, zip(*report.step_losses, strict=True)) if report else (0, 0)
    if not rows:
        return Verdict(level)
    loss = total / rows
    if level is None:
        return Verdict(LossLevel(mean=loss, rows=rows))
    margin = max((settings.spike_factor - 1) * abs(level.mean), _CHANCE_DEVIATIONS * math.sqrt(level.variance / rows))
    if loss <= level.mean + margin:
        return Verdict(_followed(level, loss, rows, settings))
    finding = f"its loss before training is {loss:.4g}, and the recent level is {level.mean:.4g}"
    if level.pressure < settings.spike_patience:
        return Verdict(level.model_copy(update={"pressure": level.pressure + 1}), True, f"held back, as {finding}")
    lasting = f"{finding}. That has lasted beyond `spike_patience`, so it is learned from now on."
    return Verdict(LossLevel(mean=loss, variance=level.variance, rows=rows), False, lasting)


def _followed(level: LossLevel, loss: float, rows: float, settings: ModelSettings) -> LossLevel:
    weight = level.rows * math.exp(-rows / settings.score_window) + rows
    share = rows / weight
    # Only rises count as noise, or a model that is learning fast would blind the guard.
    spread = 2 * rows * max(loss - level.mean, 0) ** 2
    return LossLevel(
        mean=level.mean + share * (loss - level.mean),
        variance=level.variance + share * (spread - level.variance),
        rows=weight,
        pressure=level.pressure * _RELIEF_PER_PATIENCE ** (1 / settings.spike_patience),
    )
