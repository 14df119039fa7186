"""Page's CUSUM (Biometrika, 1954) on the progressive loss, standardised by its own recent mean and spread.

River's detectors can be saved only by pickling, which a checkpoint does not allow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from streamfit.store.manifest import Manifest
from streamfit.store.watches import Cusum, Drift

OBSERVATION_ROWS = 256
"""Minibatches are pooled up to this, so that an observation is near normal."""
_NOTICES = 5
_WARM_UP = 30
_MEMORY = 200
_SLACK = 0.5
_CLIP = 4.0
"""No single observation can raise an alarm, or ruin the estimates."""


def observe(head: Manifest, step_losses: Iterable[Sequence[float]], threshold: float) -> tuple[Drift, str]:
    """Takes each step's summed loss and rows. Also gives a notice, if there was an alarm."""
    detector, alarms, at_alarm = head.drift.detector, head.drift.alarms, head.drift.rows_at_alarm
    (total, rows), read, notices = detector.pending, head.rows.read, []
    for step_total, step_rows in step_losses:
        total, rows, read = total + step_total, rows + step_rows, read + round(step_rows)
        if rows < OBSERVATION_ROWS:
            continue
        level, loss, total, rows = detector.mean, total / rows, 0, 0
        detector = _updated(detector, loss)
        if detector.up > threshold:
            alarms, at_alarm = alarms + 1, read
            notices.append(f"drift: the loss rose from about {level:.4g} to {loss:.4g}, {read:,} rows into the stream.")
        if max(detector.up, detector.down) > threshold:  # after a fall too, as the old level would hide a rise
            detector = Cusum()
    detector = detector.model_copy(update={"pending": (total, rows)})
    return Drift(detector=detector, alarms=alarms, rows_at_alarm=at_alarm), " ".join(notices[:_NOTICES])


def _updated(old: Cusum, loss: float) -> Cusum:
    up = down = 0.0
    if old.seen >= _WARM_UP:
        spread = max(math.sqrt(old.variance), 1e-3 * abs(old.mean), 1e-12)
        score = min(max((loss - old.mean) / spread, -_CLIP), _CLIP)
        up, down = max(old.up + score - _SLACK, 0), max(old.down - score - _SLACK, 0)
        loss = old.mean + score * spread
    # Successive differences show the noise without the trend of a model that is still learning.
    noise = (loss - old.last) ** 2 / 2 if old.seen else 0
    return Cusum(
        seen=old.seen + 1,
        mean=old.mean + (loss - old.mean) / min(old.seen + 1, _MEMORY),
        variance=old.variance + (noise - old.variance) / min(max(old.seen, 1), _MEMORY),
        last=loss,
        up=up,
        down=down,
    )
