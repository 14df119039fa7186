"""Keeps a faulty second launch from fencing off a driver that is running.

A run that has not marked its end may have crashed, so it is asked. As with a stop request, the question is a file
beside its epoch.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

from streamfit.cluster.halt import Halt
from streamfit.engine import accounts
from streamfit.engine.loader import BatchLoader
from streamfit.protocol.errors import ConfigError, InputError, ModelError
from streamfit.sources.contract import StreamSource
from streamfit.store import signals
from streamfit.store.fencing import epoch_name
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store

_ANSWER_SECONDS = 4.0
"""Two of a running driver's looks at its signals. Every restart after a crash waits this long, while nodes start."""
_PATIENT_SECONDS = 15.0
_POLL_SECONDS = 0.1
_LEFT_ALONE = "A driver is running on this checkpoint, and goes on. To replace it anyway, run `streamfit stop` first."


def announce_source(store: Store, epoch: int, source: str | None) -> None:
    """Records what a run reads. Until its first commit, nothing else does."""
    if source:
        store.root.create(f"{epoch_name(epoch)}.source", source.encode())


def answer_pings(store: Store, epoch: int) -> None:
    """Shows any later launch that this run is alive, by deleting its ping."""
    for name in store.root.names("epochs"):
        if f"epochs/{name}".startswith(f"{epoch_name(epoch)}.ping-"):
            store.root.delete(f"epochs/{name}")


class Takeover:
    """The checks that a launch must pass if another driver is running."""

    def __init__(self, store: Store, halt: Halt) -> None:
        self._store = store
        self._halt = halt
        self._epoch: int | None = None

    @property
    def may_replace_a_driver(self) -> bool:
        return self._epoch is not None

    def ping(self) -> None:
        """Asks the latest run whether it is alive, unless it has marked its end."""
        self._pinged = time.monotonic()
        if epoch := signals.unended_epoch(self._store):
            self._ping, self._epoch = f"{epoch_name(epoch)}.ping-{uuid.uuid4().hex}", epoch
            self._store.root.create(self._ping, b"")

    def close(self) -> None:
        if self._epoch:
            self._epoch = None
            with suppress(OSError):  # the next claim clears it away
                self._store.root.delete(self._ping)

    def require_same_source(self, source: str | None) -> None:
        if not (self._epoch and source):
            return
        try:
            theirs = self._store.root.read(f"{epoch_name(self._epoch)}.source").decode()
        except FileNotFoundError:
            return
        if theirs != source and self._is_answered(_PATIENT_SECONDS):
            raise ConfigError(f"This job reads {source}, and the checkpoint's job reads {theirs}. {_LEFT_ALONE}")

    def require_fit(self, source: StreamSource, loader: BatchLoader, labels: Sequence[str], head: Manifest) -> None:
        """Scores the source's oldest input, which tries the format, the transform, the label and the model."""
        if not self._is_answered(_ANSWER_SECONDS):
            return
        try:
            if batch := source.sample(head):
                accounts.fail_if_all_rejected(loader.score(batch, head, in_training_mode=True))
            else:
                source.require_labels(labels, head)
        except (ConfigError, InputError, ModelError) as error:
            raise type(error)(f"{error}\n{_LEFT_ALONE}") from None

    def _is_answered(self, seconds: float) -> bool:
        while self._epoch and not signals.has_ended(self._store, self._epoch):
            if self._store.root.info(self._ping) is None:
                return True
            if time.monotonic() > self._pinged + seconds:
                break
            self._halt.sleep(_POLL_SECONDS)
        return False
