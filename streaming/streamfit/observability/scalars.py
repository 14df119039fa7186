"""Writes each commit's scores for TensorBoard. Its own writer would load TensorFlow into the driver."""

from __future__ import annotations

import socket
import time
import uuid
from pathlib import Path
from typing import Any

from streamfit.observability.state import BatchDone
from streamfit.protocol.errors import ConfigError
from streamfit_connectors.filesystems.locations import local_path
from streamfit_connectors.records.files import framed


class Scalars:
    """An observer that appends each durable batch's scores to a TensorBoard event file."""

    def __init__(self, location: str) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
        except ImportError:
            raise ConfigError("The metrics setting `tensorboard` needs streamfit[tensorboard] on the driver.") from None
        if (folder := local_path(location) or (None if ":/" in location else Path(location))) is None:
            raise ConfigError(
                f"`tensorboard` is {location}, and must be on the driver's disk, where TensorBoard can read."
            )
        self._event: Any = Event
        self._file = folder / f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        except OSError as error:
            raise ConfigError(f"The `tensorboard` directory cannot be written: {error}") from None

    def __call__(self, done: BatchDone) -> None:
        """The step is the rows read, which unlike the optimizer's steps never goes back."""
        head = done.manifest
        if head.batch_rows.trained:
            event = self._event(wall_time=head.time, step=head.rows.read)
            for span, scores in (("batch", head.scores), ("recent", head.recent_scores)):
                for name, value in scores.items():
                    event.summary.value.add(tag=f"{name}/{span}", simple_value=value)
            self._append(event)

    def _append(self, event: Any) -> None:
        with self._file.open("ab") as file:
            file.write(framed(event.SerializeToString()))
