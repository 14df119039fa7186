"""What the engine asks of a source."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from streamfit.observability.lag import LagProbe
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.ranges import RangeLog

ADOPT = "`streamfit adopt` keeps the model and starts the stream afresh."
Submit = Callable[[PendingBatch], None]
"""Gives a batch to the engine, and blocks until the source may go on. It raises Halted if the run ends first.

A batch with a range has then been logged, and any other has been committed.
"""


class StreamSource:
    """A stream of micro-batches. `validate`, `resume` and `start` are called in that order, and `stop` at any time."""

    name: str | None = None
    """The directory or the topics, if they are known."""
    lag_probe: LagProbe | None = None
    label_probes: Mapping[str, LagProbe] = MappingProxyType({})
    """One for each source of late labels, by its name."""
    ranges: RangeLog | None = None
    """None for a stream whose batches cannot be read again, and so must be committed in Spark's callback."""

    def validate(self, head: Manifest) -> None:
        """Refuses a source that is unusable, or that the model's position does not belong to.

        It is called before the fencing token is claimed, so it changes nothing, and another driver may be committing.
        """
        raise NotImplementedError

    def require_labels(self, labels: Sequence[str], head: Manifest) -> None:
        """Raises InputError if the first batch will lack a label, where that can be told without the stream."""

    def sample(self, head: Manifest) -> Batch | None:
        """Returns a batch of the oldest input, if it can be read without the stream. It changes nothing."""
        return None

    def latest(self, head: Manifest) -> Batch | None:
        """The same for the newest input, which alone may have a new column."""
        return self.sample(head)

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        """Readies the source to go on from `head`, and returns the batches that were logged after it."""
        raise NotImplementedError

    def start(self, submit: Submit) -> None:
        """Starts the stream, also after a failure."""
        raise NotImplementedError

    def poll(self) -> bool:
        """Returns whether the stream has ended well, and raises if it has failed. It may submit deferred input."""
        raise NotImplementedError

    def committed(self, head: Manifest) -> None:
        """Learns of a new commit. It must not block."""

    def drive(self) -> None:
        """Starts whatever the user has left unstarted, as they are now waiting for the end."""

    def stop(self) -> None:
        """Stops the stream for good. It does not raise, even if the JVM has gone."""
        raise NotImplementedError
