"""Fencing tokens. Each has a number, its epoch, and only the holder of the newest may commit."""

from __future__ import annotations

import json
import socket
import uuid
from collections.abc import Iterable
from contextlib import suppress

from streamfit.protocol.errors import ConfigError, Superseded
from streamfit_connectors.filesystems.contract import Folder


def epoch_name(epoch: int) -> str:
    return f"epochs/{epoch:09}"


def newest_epoch(root: Folder) -> int:
    """Returns the newest token's number, or 0 if no writer has opened the root."""
    return _newest(root.names("epochs"))


class FencingToken:
    """The right to commit. Creating it fences off every earlier driver."""

    def __init__(self, root: Folder) -> None:
        self._root = root
        self.number = self._claim()
        # Numbers start again under a root that was deleted, so the number alone does not show whose it is.
        self._mark = f"{epoch_name(self.number)}.{uuid.uuid4().hex}"
        root.create(self._mark, b"")

    def require_newest(self) -> None:
        names = self._root.names("epochs")
        if (newest := _newest(names)) > self.number:
            who = "Another driver"
            with suppress(OSError, ValueError, KeyError):
                who += f" on {json.loads(self._root.read(epoch_name(newest)))['host']}"
            raise Superseded(
                f"{who} has taken over {self._root.uri} (epoch {newest}; this one has {self.number}), "
                "so this driver commits nothing more."
            )
        if self._mark.removeprefix("epochs/") not in names:
            raise ConfigError(
                f"{self._root.uri} was deleted or replaced during the run, so this driver commits nothing more."
            )

    def delete_older(self) -> None:
        with suppress(OSError):  # the next writer tries again
            for name in self._root.names("epochs"):
                if (number := name.partition(".")[0]).isdecimal() and int(number) < self.number:
                    self._root.delete(f"epochs/{name}")

    def _claim(self) -> int:
        number = 0
        while True:
            # A signal that has outlived its epoch must not reach this one.
            number = max(number, _newest(name.partition(".")[0] for name in self._root.names("epochs"))) + 1
            with suppress(FileExistsError):  # another writer got there first
                self._root.create(epoch_name(number), json.dumps({"host": socket.gethostname()}).encode())
                return number


def _newest(names: Iterable[str]) -> int:
    return max((int(name) for name in names if name.isdecimal()), default=0)
