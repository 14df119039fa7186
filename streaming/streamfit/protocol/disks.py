"""Turns a failed write, as to a full disk, into one line that names the directory and the setting that chose it."""

from __future__ import annotations

import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from streamfit.protocol.errors import StorageError

PROBE_BYTES = 256 << 10
"""More than a writer that fails is likely to free by deleting its temporary file."""


@dataclass(frozen=True)
class Directory:
    """A kind of directory that streamfit writes to."""

    title: str
    setting: str
    is_local: bool = False
    """Whether each host has its own, so that the message must name the host."""

    def explain(self, place: object, cause: OSError) -> str:
        if not self.is_local and cause.errno and not str(place).startswith("file:"):
            # Hadoop's errors have no errno, so this is from the local copy through which data reaches the JVM.
            return DRIVER_SCRATCH.explain(tempfile.gettempdir(), cause)
        host = f" on {socket.gethostname()}" if self.is_local else ""
        return f"The {self.title} {place}{host} cannot be written: {_reason(cause)}. See {self.setting}."

    @contextmanager
    def writing(self, place: object) -> Iterator[None]:
        """Explains the block's failed writes. Errors that callers tell by class, such as FileExistsError, pass."""
        try:
            yield
        except OSError as error:
            if type(error) not in (OSError, shutil.Error):
                raise
            raise StorageError(self.explain(place, error)) from None

    def require_room(self, folder: Path, size: int) -> None:
        """Raises unless `size` more bytes fit. It tells whether another process failed for lack of space."""
        with self.writing(folder), tempfile.TemporaryFile(dir=folder) as probe:
            for _ in range(size // PROBE_BYTES + 1):
                probe.write(bytes(PROBE_BYTES))


CHECKPOINT = Directory("checkpoint directory", "`[checkpoint] path` and `keep`")
PUBLISH = Directory("publish directory", "`[publish] path` and `keep`")
SPILL = Directory("spill directory", "`spark.local.dir` and `[cluster] staging_memory`", is_local=True)
EXECUTOR_SCRATCH = Directory("scratch directory", "`spark.local.dir`", is_local=True)
JOIN_SCRATCH = Directory("driver's scratch directory", "`spark.local.dir`", is_local=True)
DRIVER_SCRATCH = Directory("temporary directory", "the variable `TMPDIR`", is_local=True)


def _reason(error: OSError) -> str:
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):  # copytree lists each file's failure
        return str(error.args[0][0][2])
    return (error.strerror or str(error)).partition("\n")[0].rstrip(".")
