"""Holds a micro-batch's rows on a node until its commit, in memory up to a budget and then on disk."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import pyarrow as pa

from streamfit.protocol.disks import SPILL
from streamfit.protocol.errors import StorageError

Key = tuple[Any, ...]
Piece: TypeAlias = pa.RecordBatch | tuple[int, int]
"""Rows, or their offset and length in the spill file."""


class RowBuffer:
    """One stage is open at a time, and whatever comes for another is from a job that was given up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._spill: IO[bytes] | None = None
        self.open(stage=None, memory=0)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"put_rows": self.put_rows, "seal": self.seal, "sealed": self.sealed, "close": self.close}

    def open(self, stage: str | None, memory: int) -> None:
        with self._changed:
            if self._spill:
                with suppress(OSError):  # on a full disk it fails to flush, and closes all the same
                    self._spill.close()
            self._stage = stage
            self._free_memory = memory
            self._spill = None
            self._spill_failure: str | None = None
            self._pieces: dict[tuple[Key, int], list[Piece]] = defaultdict(list)
            self._seals: dict[Key, dict[str, Any]] = {}
            self._arrivals = 0
            self._closed = False
            self._changed.notify_all()

    def put_rows(self, batches: list[pa.RecordBatch], stage: str, key: Key, attempt: int) -> None:
        """A failure to spill is raised by `rows`, from where it reaches the driver without a Spark task's traceback."""
        with self._changed:
            self._require(stage)
            self._arrivals += 1
            try:
                self._pieces[key, attempt] += () if self._spill_failure else map(self._keep, batches)
            except OSError as error:
                self._spill_failure = SPILL.explain(self._folder.parent, error)

    def seal(self, stage: str, seals: list[dict[str, Any]]) -> None:
        """The first attempt to finish a split is the one that counts. Only the chief is told."""
        with self._changed:
            self._require(stage)
            for seal in seals:
                self._seals.setdefault(tuple(seal["key"]), seal)
            self._arrivals += 1
            self._changed.notify_all()

    def close(self, stage: str) -> None:
        """Spark's job has ended, so nobody need wait for more."""
        with self._changed:
            self._closed = self._closed or stage == self._stage
            self._changed.notify_all()

    def sealed(self, stage: str, known: int, wait: float) -> dict[str, Any]:
        """The seals after the first `known`, as soon as there are any."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._seals) > known or self._closed or stage != self._stage, wait)
            self._require(stage)
            seals = list(self._seals.values())[known:]
            return {"seals": seals, "closed": self._closed, "arrivals": self._arrivals}

    def rows(self, key: Key, attempt: int) -> Iterator[pa.RecordBatch]:
        if self._spill_failure:
            raise StorageError(self._spill_failure)
        for piece in self._pieces.get((key, attempt), ()):
            if isinstance(piece, tuple):
                assert self._spill is not None
                piece = pa.ipc.open_stream(os.pread(self._spill.fileno(), piece[1], piece[0])).read_next_batch()
            yield piece

    def _keep(self, batch: pa.RecordBatch) -> Piece:
        if (size := batch.nbytes) <= self._free_memory:
            self._free_memory -= size
            return batch
        self._spill = self._spill or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        start = self._spill.tell()
        with pa.ipc.new_stream(self._spill, batch.schema) as writer:
            writer.write_batch(batch)
        self._spill.flush()
        return start, self._spill.tell() - start

    def _require(self, stage: str) -> None:
        if stage != self._stage:
            raise KeyError("this attempt at the micro-batch is over")
