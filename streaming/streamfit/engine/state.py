"""The engine's state. Only `transitions.step` makes a new one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from streamfit.config.settings import ClusterSettings
from streamfit.engine.events import Commit, Effect, Fence, Lane, Log, ScoringAsked, Submitted
from streamfit.engine.policies.retries import Retries
from streamfit.observability.state import Phase
from streamfit.store.manifest import NOTHING, Manifest

if TYPE_CHECKING:
    from streamfit.engine.accounts import TrainedBatch
    from streamfit.sources.batch import PendingBatch

_SHORTEST_WRITE_LIMIT = 300.0
"""Beyond the Hadoop client's own timeouts, after which a write can be tried again."""


class Mode(Enum):
    """Where a run is in its life. It only moves forward."""

    STARTING = auto()
    RUNNING = auto()
    DRAINING = auto()
    PUBLISHING = auto()
    CLOSING = auto()
    STOPPED = auto()


class Nodes(Enum):
    """What the nodes need before they can train."""

    READY = auto()
    STALE = auto()
    """A restore of the durable model."""
    BROKEN = auto()
    """A relaunch, and then that restore."""


class Task(NamedTuple):
    """An effect that is under way, and when it began."""

    effect: Effect
    since: float


@dataclass
class State:
    """All that the engine knows. `logged` is the commit's batches, then `trained`, then those still to train."""

    settings: ClusterSettings
    commit_every: float = 0
    publishes: bool = False

    mode: Mode = Mode.STARTING
    has_started: bool = False
    """Whether the stream has run. Until then every failure is final."""
    source_has_ended: bool = False
    nodes: Nodes = Nodes.STALE
    may_restart_in_place: bool = True
    """Not again until the nodes have got somewhere, as the fault may lie with a host or a template."""
    busy: dict[Lane, Task] = field(default_factory=dict)
    backoff: dict[Lane, float] = field(default_factory=dict)
    """The lanes whose last effect failed, and when each may try again."""
    retries: Retries = field(default_factory=Retries)
    failure: BaseException | None = None
    deadline: float = math.inf
    """Of draining, or of the last publication."""

    durable: Manifest = field(default_factory=lambda: NOTHING)
    unlogged: PendingBatch | None = None
    logged: tuple[PendingBatch, ...] = ()
    """Every batch after the durable head. One that cannot be replayed is here without being in the log."""
    commit: Commit | None = None
    """The one commit that is being written, or that waits to be tried again."""
    trained: tuple[TrainedBatch, ...] = ()
    """What the nodes have learned since the last snapshot."""
    furthest: int = 0
    """How many of `logged` have been trained at some time. Replaying them is no progress."""
    overflowed: tuple[PendingBatch, ...] = ()
    commit_due: float = -math.inf
    last_data: float = 0

    submitted: Submitted | None = None
    scoring: ScoringAsked | None = None
    publish_is_due: bool = False

    @property
    def applied(self) -> int:
        """How many of `logged` the nodes hold, if they are ready."""
        return len(self.trained) + (len(self.commit.batches) if self.commit else 0)

    @property
    def base(self) -> Manifest:
        """The account of the model that the nodes hold, if they are ready."""
        batches = self.trained or (self.commit.batches if self.commit else ())
        return batches[-1].manifest if batches else self.durable

    @property
    def write_limit(self) -> float:
        """How long a write may take. A frozen node is given up first, after `stall_timeout`."""
        return max(2 * self.settings.stall_timeout, _SHORTEST_WRITE_LIMIT)

    @property
    def write_deadline(self) -> float:
        writes = (task.since for task in self.busy.values() if isinstance(task.effect, (Fence, Log, Commit)))
        return min(writes, default=math.inf) + self.write_limit

    def next_timer(self, now: float) -> float:
        """When a `Timer` is needed, if no other event comes first."""
        times = (*self.backoff.values(), self.deadline, self.write_deadline, self.commit_due)
        return min((each for each in times if each > now), default=math.inf)

    @property
    def phase(self) -> Phase:
        """What metrics, probes and views show."""
        if self.mode is Mode.STOPPED:
            return "stopped"
        if self.mode not in (Mode.STARTING, Mode.RUNNING):
            return "stopping"
        if not self.has_started:
            return "starting"
        if self.backoff or self.nodes is Nodes.BROKEN:
            return "recovering"
        return "training" if self.commit or len(self.logged) > len(self.trained) else "waiting"
