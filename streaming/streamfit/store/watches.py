"""What the engine's policies keep in a commit, so that they go on from it."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

PATIENCE_STEPS = 1000
"""A new model starts far worse than the baseline, and gets this long to catch up."""


class Record(BaseModel):
    """A frozen part of a manifest."""

    model_config = ConfigDict(frozen=True)


class LossLevel(Record):
    """What the spike guard knows of recent batches' loss before training."""

    mean: float
    variance: float = 0
    """Of one row's loss, as judged from the batches' means."""
    rows: float = 0
    """The weight of these estimates, which fades."""
    pressure: float = 0
    """A count of the batches held back, which fades with each one that is let through."""


class Cusum(Record):
    """The drift detector since its last restart."""

    seen: int = 0
    mean: float = 0
    variance: float = 0
    last: float = 0
    up: float = 0
    down: float = 0
    pending: tuple[float, float] = (0, 0)
    """The summed loss and the rows of an observation that is not yet whole."""


class Drift(Record):
    """The drift detector's state and its alarms so far."""

    detector: Cusum = Cusum()
    alarms: int = 0
    rows_at_alarm: int | None = None
    """The rows that had been read at the last one."""


class RejectWindow(Record):
    """The latest input, as runs of (read, rejected), oldest first."""

    runs: tuple[tuple[int, int], ...] = ()
    best: tuple[int, int] | None = None
    """The window that best shows how little the job can reject."""


class RecentRejects(Record):
    """What the reject limit knows of recent input."""

    records: RejectWindow = RejectWindow()
    files: RejectWindow = RejectWindow()
    """Here a file counts as rejected if not even its records could be told apart."""


class BaselineWatch(Record):
    """How the model's loss compares with that of predicting the label's running mean."""

    loss: float
    floor: float = 0
    """The lowest loss possible, which for some losses is below zero."""
    rows: float = 0
    """The weight of these estimates, which fades."""
    pending: tuple[float, float, int] = (0, 0, 0)
    """The summed loss, the rows and the steps of a block that is not yet whole."""
    worse_steps: int = 0
    """For how many steps the model has been far worse."""

    @property
    def is_far_worse(self) -> bool:
        return self.worse_steps >= PATIENCE_STEPS


class Differences(Record):
    """A challenger's loss less the champion's, over some blocks of rows."""

    blocks: int = 0
    rows: float = 0
    mean: float = 0
    squares: float = 0
    """The sum of the squared deviations from `mean`."""
    champion_loss: float = 0
    late_champion_loss: float = 0
    """The same mean, with each block weighted by its number."""


class Comparison(Record):
    """A challenger against the champion. `judged` covers the last full round and this one, and `current` this one."""

    judged: Differences = Differences()
    current: Differences = Differences()
    rounds: int = 0
    pending: tuple[float, float, float] = (0, 0, 0)
    """The two summed losses and the rows of a block that is not yet whole."""
    bound: float | None = None
    """How far `judged.mean` may be from the true difference. None while there are too few blocks to say."""
