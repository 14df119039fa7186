"""Compares a challenger with the champion on paired progressive loss, and says when it has won.

The bound is the asymptotic confidence sequence of Waudby-Smith and others ("Time-uniform central limit theory and
asymptotic confidence sequences", 2024), which holds at all times at once. So that old evidence lapses, a new sequence
starts with each round, and the rounds share the chance of error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamfit.config.settings import PromotionSettings
from streamfit.engine.policies.drift import OBSERVATION_ROWS
from streamfit.store.manifest import Manifest
from streamfit.store.watches import Comparison, Differences

FEWEST_BLOCKS = 40
_TIGHTEST_AT_BLOCKS = 200
_WINDOWS_PER_ROUND = 2
_HEAD_START = 1.5
"""With this factor, the gain is about half of that from the first half of the rows to the second."""


class Steps(NamedTuple):
    """One model's steps in a micro-batch."""

    losses: Sequence[Sequence[float]]
    """Each one's summed loss and rows, which are zero if it was dropped."""
    batch_size: int


def observe(old: Comparison | None, champion: Steps, own: Steps, rows: int, window: int, risk: float) -> Comparison:
    """Adds a micro-batch of that many rows. `risk` is the chance that the bound ever fails."""
    old = old or Comparison()
    judged, current, rounds, pending = old.judged, old.current, old.rounds, np.array(old.pending)
    size = max(champion.batch_size, own.batch_size)
    edges = np.append(np.arange(0, rows, size), rows)
    steps = np.stack([_summed(champion, edges), _summed(own, edges), np.diff(edges)], axis=1)
    for step in steps[np.isfinite(steps).all(axis=1)]:
        if (pending := pending + step)[2] < OBSERVATION_ROWS:
            continue
        judged, current = (_with_block(each, *pending.tolist()) for each in (judged, current))
        pending = np.zeros(3)
        if current.rows >= _WINDOWS_PER_ROUND * window and current.blocks >= FEWEST_BLOCKS:
            judged, current, rounds = current, Differences(), rounds + 1
    began = max(rounds, 1)
    bound = _radius(judged, risk / (began * (began + 1))) if judged.blocks >= FEWEST_BLOCKS else None
    return Comparison(judged=judged, current=current, rounds=rounds, pending=tuple(pending.tolist()), bound=bound)


def has_won(comparison: Comparison | None, margin: float) -> bool:
    """Whether the challenger's loss is surely lower than the champion's by that share of it.

    While models are young, one that is merely a little further along has a real lead, which will not last. So for as
    long as the first rows count, the lead must also exceed what the champion has itself been gaining.
    """
    if comparison is None or comparison.bound is None:
        return False
    judged = comparison.judged
    gaining = _HEAD_START * max(judged.champion_loss - judged.late_champion_loss, 0) if comparison.rounds < 2 else 0
    return judged.mean + comparison.bound < -margin * abs(judged.champion_loss) - gaining


def winners(manifest: Manifest, settings: PromotionSettings) -> list[tuple[str, Comparison]]:
    """The challengers that have won, the best first."""
    found = [(name, each.comparison) for name, each in manifest.challengers.items() if each.comparison]
    won = [(name, each) for name, each in found if has_won(each, settings.margin)]
    return sorted(won, key=lambda each: each[1].judged.mean)


def _summed(steps: Steps, edges: np.ndarray) -> np.ndarray:
    """The loss between each two edges, as if a step's rows had equal shares of it. NaN where a step was dropped."""
    totals, rows = np.array(steps.losses, np.float64).reshape(-1, 2).T
    own_edges = np.minimum(np.arange(len(rows) + 1) * steps.batch_size, edges[-1])

    def between(values: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(edges, own_edges, np.append(0, np.cumsum(values))))

    sums = between(totals / np.where(rows > 0, rows, 1) * np.diff(own_edges))
    return np.where(between(rows == 0) > 0, np.nan, sums)


def _with_block(old: Differences, champion: float, own: float, rows: float) -> Differences:
    blocks, difference = old.blocks + 1, (own - champion) / rows
    mean = old.mean + (difference - old.mean) / blocks
    return Differences(
        blocks=blocks,
        rows=old.rows + rows,
        mean=mean,
        squares=old.squares + (difference - old.mean) * (difference - mean),
        champion_loss=old.champion_loss + (champion / rows - old.champion_loss) / blocks,
        late_champion_loss=old.late_champion_loss + (champion / rows - old.late_champion_loss) * 2 / (blocks + 1),
    )


def _radius(judged: Differences, risk: float) -> float:
    count, surprise = judged.blocks, -2 * math.log(risk)
    spread = (surprise + math.log1p(surprise)) / _TIGHTEST_AT_BLOCKS
    width = (count * spread + 1) / (count**2 * spread) * (math.log1p(count * spread) + surprise)
    return math.sqrt(judged.squares / (count - 1) * width)
