"""What the service asks of a stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from streamfit.observability.lag import LagProbe
from streamfit.sources.batch import PendingBatch
from streamfit.store.manifest import Manifest


class Feed(Protocol):
    gauge: LagProbe | None
    trigger: float
    source: str | None
    """The directory or the topics, if they are known."""

    def check(self, head: Manifest) -> None:
        """Refuses a source that is unusable, or that the model's position does not belong to.

        It is called before the epoch is claimed, so it changes nothing, and another driver may still be committing.
        """

    def prepare(self, head: Manifest) -> None:
        """Readies Spark's checkpoint to go on from `head`. Called once, with the epoch held."""

    def start(self, accept: Callable[[PendingBatch], None]) -> None:
        """Also called after a failure. `accept` is called on Spark's thread."""

    def catch_up(self, head: Manifest) -> PendingBatch | None:
        """A batch of input that was deferred and is ready now, which Spark will not offer again."""

    def drive(self) -> None:
        """The user is now waiting for the end, so whatever they have left unstarted may start."""

    def has_ended(self) -> bool:
        """Whether the stream has ended well. Raises StreamfitError or OSError if it has failed."""

    def stop(self) -> None: ...
