"""A list that goes on in the driver's disk when it grows large."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Generic, TypeVar

from streamfit.protocol.disks import JOIN_SCRATCH

T = TypeVar("T")
MEMORY_BYTES = 64 << 20


class Spool(Generic[T]):
    """All items are added before any is read. Its file has no name, so no other process reaches it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size, self._count = folder, 0, 0
        self._first: list[T] = []
        self._file: IO[bytes] | None = None

    def add(self, item: T, size: int) -> None:
        self._size, self._count = self._size + size, self._count + 1
        if self._size <= MEMORY_BYTES:
            self._first.append(item)
            return
        with JOIN_SCRATCH.writing(self._folder):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()

    def with_last(self) -> Iterator[tuple[T, bool]]:
        """Yields each item, and whether it is the last."""
        if self._file:
            self._file.seek(0)
        for number in range(self._count):
            item = pickle.load(self._file) if self._file and number >= len(self._first) else self._first[number]
            yield item, number + 1 == self._count

    def close(self) -> None:
        self._first.clear()
        if self._file:
            with suppress(OSError):  # closing would try a failed write again
                self._file.close()
