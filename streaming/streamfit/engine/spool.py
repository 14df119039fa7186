"""A list that moves to the driver's disk when it grows large."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from streamfit.protocol.disks import JOIN_SCRATCH

T = TypeVar("T")
_MEMORY_BYTES = 32 << 20


class Spool(Generic[T]):
    """All items are added before any is read. Its file has no name, so no other process reaches it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115

    def add(self, item: T) -> None:
        with JOIN_SCRATCH.writing(self._folder):
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        self._count += 1

    def with_last(self) -> Iterator[tuple[T, bool]]:
        """Yields each item, and whether it is the last."""
        self._file.seek(0)
        for number in range(1, self._count + 1):
            yield pickle.load(self._file), number == self._count

    def close(self) -> None:
        with suppress(OSError):  # closing would try a failed write again
            self._file.close()
