"""What the engine is told (events), and what it asks to have done (effects).

An effect that blocks runs on its lane, and answers with one event: its own, or `Failed`.
"""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from streamfit.engine.accounts import TrainedBatch
    from streamfit.sources.batch import Batch, PendingBatch
    from streamfit.store.manifest import Manifest
    from streamfit.store.writer import Snapshot


class Lane(Enum):
    """A thread that runs one effect at a time."""

    SOURCE = auto()
    LOG = auto()
    NODES = auto()
    COMMIT = auto()
    PUBLISH = auto()
    CLOSE = auto()


class Event:
    """Something that has happened."""

    frees: ClassVar[Lane | None] = None
    """The lane whose effect this event answers."""


class Effect:
    """Something to be done."""

    lane: ClassVar[Lane | None] = None
    """None for an effect that cannot block."""


@dataclass(frozen=True)
class Timer(Event):
    """A deadline may have come."""


@dataclass(frozen=True)
class StopAsked(Event):
    """The run is to end: after the batch in hand, or at once if `is_forced`."""

    error: BaseException | None = None
    is_forced: bool = False


@dataclass(frozen=True)
class Inspected(Event):
    """What the watchdog sees, several times a second."""

    nodes_are_alive: bool = True
    publish_is_due: bool = False
    input_allowance: float = 0
    """Seconds to add to the feed timeout, as input may be waiting for Spark to pick it up."""
    source_is_reachable: bool = True


@dataclass(frozen=True)
class Submitted(Event):
    """The source has a batch, and waits for `reply` before it plans the next. A promotion is one with no range."""

    batch: PendingBatch
    reply: Future[None]


@dataclass(frozen=True)
class ScoringAsked(Event):
    """The publisher waits for the durable model's score on the held-out data."""

    reply: Future[Any]


@dataclass(frozen=True)
class Failed(Event):
    """The effect on a lane has raised."""

    lane: Lane
    error: BaseException


@dataclass(frozen=True)
class Validate(Effect):
    """Checks the job against its source and its checkpoint, and starts nothing."""

    lane = Lane.NODES


@dataclass(frozen=True)
class Validated(Event):
    """Nothing is wrong that could be seen without the model."""

    frees = Lane.NODES


@dataclass(frozen=True)
class Launch(Effect):
    """Starts the nodes, and checks the builder's model against the checkpoint."""

    lane = Lane.NODES


@dataclass(frozen=True)
class Launched(Event):
    """The job is fit to replace any driver that is running."""

    frees = Lane.NODES


@dataclass(frozen=True)
class Fence(Effect):
    """Claims the fencing token, and reads where the job stands."""

    lane = Lane.NODES


@dataclass(frozen=True)
class Fenced(Event):
    """No earlier driver can write any more. `backlog` has the batches that were logged after `head`."""

    frees = Lane.NODES
    head: Manifest
    backlog: tuple[PendingBatch, ...]


@dataclass(frozen=True)
class RunSource(Effect):
    """Runs the stream until it ends or fails."""

    lane = Lane.SOURCE


@dataclass(frozen=True)
class SourceStarted(Event):
    """The stream is running."""


@dataclass(frozen=True)
class SourceEnded(Event):
    """The stream will submit nothing more."""

    frees = Lane.SOURCE


@dataclass(frozen=True)
class Log(Effect):
    """Appends a batch's range to the range log. It may be repeated."""

    lane = Lane.LOG
    batch: PendingBatch


@dataclass(frozen=True)
class Logged(Event):
    """The submitted batch's range is durable."""

    frees = Lane.LOG


@dataclass(frozen=True)
class Restore(Effect):
    """Makes the nodes hold a commit, after replacing them if `relaunch` is set."""

    lane = Lane.NODES
    head: Manifest
    relaunch: bool
    in_place: bool = False
    """Whether it is enough to replace their programs, if all the supervisors can do that."""


@dataclass(frozen=True)
class Restored(Event):
    """The nodes hold the durable model."""

    frees = Lane.NODES


@dataclass(frozen=True)
class Plan(Effect):
    """Works out a batch's splits, without touching the nodes. `base` describes the model before it."""

    lane = Lane.NODES
    batch: PendingBatch
    base: Manifest


@dataclass(frozen=True)
class Planned(Event):
    """The next batch can be read."""

    frees = Lane.NODES
    plan: Batch


@dataclass(frozen=True)
class Train(Effect):
    """Loads a batch, trains on it and judges the outcome."""

    lane = Lane.NODES
    plan: Batch
    base: Manifest
    check_every_step: bool


@dataclass(frozen=True)
class Trained(Event):
    """The nodes have learned the next batch."""

    frees = Lane.NODES
    batch: TrainedBatch


@dataclass(frozen=True)
class Skipped(Event):
    """A batch that is not logged needs no commit: it is empty, or the model has it already."""

    frees = Lane.NODES


@dataclass(frozen=True)
class Overflowed(Event):
    """A step left the state non-finite, so the batch must be trained again with every step checked."""

    frees = Lane.NODES


@dataclass(frozen=True)
class Voided(Event):
    """Training began on rows that a transform must make anew. The batch is to be trained again."""

    frees = Lane.NODES


@dataclass(frozen=True)
class TakeSnapshot(Effect):
    """Freezes a copy of the state that `batches` have led to from `head`."""

    lane = Lane.NODES
    head: Manifest
    batches: tuple[TrainedBatch, ...]


@dataclass(frozen=True)
class SnapshotTaken(Event):
    """Training may go on. The snapshot is None if no batch has changed the model."""

    frees = Lane.NODES
    snapshot: Snapshot | None


@dataclass(frozen=True)
class Commit(Effect):
    """Uploads a snapshot and commits it as the successor of `head`. It may be repeated."""

    lane = Lane.COMMIT
    head: Manifest
    batches: tuple[TrainedBatch, ...]
    snapshot: Snapshot | None


@dataclass(frozen=True)
class Committed(Event):
    """The durable head has advanced."""

    frees = Lane.COMMIT
    head: Manifest
    seconds: float = 0


@dataclass(frozen=True)
class Score(Effect):
    """Scores the held-out data with the durable model, and gives the outcome to `reply`."""

    lane = Lane.NODES
    head: Manifest
    reply: Future[Any]


@dataclass(frozen=True)
class Scored(Event):
    """Scoring has ended. Its failure is the publisher's to deal with, but may have cost the nodes."""

    frees = Lane.NODES
    error: BaseException | None = None


@dataclass(frozen=True)
class Publish(Effect):
    """Takes the durable model through the gate, if it is new."""

    lane = Lane.PUBLISH


@dataclass(frozen=True)
class Published(Event):
    """The publisher has finished, whatever it decided."""

    frees = Lane.PUBLISH


@dataclass(frozen=True)
class Close(Effect):
    """Stops the stream and the nodes, and marks the run as ended."""

    lane = Lane.CLOSE


@dataclass(frozen=True)
class Closed(Event):
    """Nothing of the run is left."""

    frees = Lane.CLOSE


@dataclass(frozen=True)
class Reply(Effect):
    """Lets a waiting caller go on, or refuses it because the run is ending."""

    reply: Future[Any]
    is_refusal: bool = False


@dataclass(frozen=True)
class Report(Effect):
    """Shows batches that have become durable to metrics, lag and the terminal."""

    head: Manifest
    batches: tuple[TrainedBatch, ...]
    commit_seconds: float


@dataclass(frozen=True)
class ReportRetry(Effect):
    """Counts and logs a failure that will be tried again."""

    error: BaseException
    pause: float


@dataclass(frozen=True)
class Interrupt(Effect):
    """Tells blocking work to stop waiting, and with `is_forced` to give up."""

    is_forced: bool
