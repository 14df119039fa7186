"""A node's log, which all of its processes append to."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_MAX_BYTES = 16 << 20
_KEPT_BYTES = 1 << 20
_ECHO_SECONDS = 0.2


def log_tail(folder: Path, size: int = 3000) -> str:
    try:
        with (folder / "node.log").open("rb") as log:
            log.seek(max(log.seek(0, 2) - size, 0))
            return log.read().decode(errors="replace").strip()
    except OSError:
        return ""


class NodeLog:
    """Trims a node's log, and echoes it on a thread of its own, so that a frozen reader holds nothing up."""

    def __init__(self, folder: Path, echo: int | None) -> None:
        self._file = os.open(folder / "node.log", os.O_RDWR | os.O_APPEND)
        self._lock = threading.Lock()
        self._echoed = 0
        self._echoing = echo is not None
        if echo is not None:
            threading.Thread(target=self._keep_echoing, args=(echo,), daemon=True).start()

    def trim(self) -> None:
        """The log is open for appending, so writers follow the cut."""
        with self._lock:
            if (size := os.fstat(self._file).st_size) > _MAX_BYTES:
                tail = os.pread(self._file, _KEPT_BYTES, size - _KEPT_BYTES)
                os.ftruncate(self._file, 0)
                os.write(self._file, tail)
                self._echoed = max(self._echoed - (size - _KEPT_BYTES), 0)

    def flush(self) -> None:
        deadline = time.monotonic() + 1
        while self._echoing and self._echoed < os.fstat(self._file).st_size and time.monotonic() < deadline:
            time.sleep(0.02)

    def _keep_echoing(self, echo: int) -> None:
        with suppress(OSError):  # the reader has gone
            while True:
                with self._lock:
                    data = os.pread(self._file, 1 << 16, self._echoed)
                written = os.write(echo, data)
                with self._lock:
                    self._echoed += written
                time.sleep(0 if data else _ECHO_SECONDS)
        self._echoing = False
