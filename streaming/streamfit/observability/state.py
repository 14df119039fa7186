"""What the service is doing now. The driver writes it; metrics and the terminal only read it."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from streamfit.observability.lag import Lag
from streamfit.store.manifest import NOTHING, Manifest

log = logging.getLogger("streamfit")
Phase = Literal["starting", "waiting", "training", "recovering", "stopping", "stopped"]


@dataclass(frozen=True)
class RejectedCause:
    """How many of a batch's records one cause rejected, and the first of them."""

    cause: str
    count: int
    origin: str
    reason: str
    record: str


@dataclass(frozen=True)
class BatchDone:
    manifest: Manifest
    seconds: float
    phases: Mapping[str, float]
    """Staging and training overlap, so these may add up to more than `seconds`."""
    first_reject: Mapping[str, Any] | None
    causes: Sequence[RejectedCause] = ()
    """The commonest first."""


@dataclass
class ServiceState:
    """Each field is replaced whole, so that a reader needs no lock and never waits for training."""

    feed_timeout: float | None
    phase: Phase = "starting"
    head: Manifest = NOTHING
    last_batch: BatchDone | None = None
    last_data: float = field(default_factory=time.monotonic)
    inspected: float = field(default_factory=time.monotonic)
    """When the service last looked itself over, which takes an answer from Spark's JVM."""
    lag: Lag | None = None
    """None while it is unknown."""
    source_reachable: bool | None = None
    ignored_files: Mapping[str, int] = field(default_factory=dict)
    retries: Counter[str] = field(default_factory=lambda: Counter(cluster=0, source=0, storage=0, model=0))
    published: Mapping[str, Any] | None = None
    """The highest version's card, with its `version`."""
    publishes: Counter[str] | None = None
    """By outcome; None if the job does not publish."""
    score_window: int = 0
    live_workers: Callable[[], int] = lambda: 0
    can_train: Callable[[], bool] = lambda: True
    """False from the moment that a node is lost or an attempt fails, until rows can flow again."""
    observers: list[Callable[[BatchDone], None]] = field(default_factory=list)

    @property
    def reported_phase(self) -> Phase:
        """What metrics, probes and views show. A thread that is blocked on a lost node cannot update `phase`."""
        return "recovering" if self.phase in ("waiting", "training") and not self.can_train() else self.phase

    def enter(self, phase: Phase) -> None:
        """For a batch's thread, which may outlast the closing and must not undo it."""
        if self.phase not in ("stopping", "stopped"):
            self.phase = phase

    def batch_done(self, done: BatchDone) -> None:
        self.head = done.manifest
        self.last_batch = done
        for observer in self.observers:
            try:
                observer(done)
            except Exception:  # a closed terminal must not undo a commit
                log.debug("An observer failed", exc_info=True)
