"""The driver's copies of the waiting parts, which it maps into memory only while it reads them."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from streamfit.protocol.disks import JOIN_SCRATCH
from streamfit.store.waiting import WAITING, WaitingPart
from streamfit_connectors.filesystems.local import LocalFolder


def scratch_folder() -> Path:
    """A new place in Spark's own scratch space on the driver, which Spark removes even if this process is killed."""
    from pyspark import SparkFiles

    return Path(SparkFiles.getRootDirectory()).parent / f"streamfit-waiting-{uuid.uuid4().hex}"


class PartFiles:
    """A new part lies only here until a commit names it. An older one is fetched when it is first read."""

    def __init__(self, folder: Path, epoch: int, fetch: Callable[[WaitingPart], Iterator[bytes]]) -> None:
        self.folder = folder
        self._local, self._epoch, self._fetch = LocalFolder(folder), epoch, fetch
        with JOIN_SCRATCH.writing(folder):
            self._local.make_folder(WAITING)

    def write(self, rows: pa.RecordBatch, batch: int) -> tuple[str, int, str]:
        """Returns the new file's name, size and hash."""
        name = f"{WAITING}/{batch:012}-{self._epoch}-{uuid.uuid4().hex[:12]}.arrow"
        with JOIN_SCRATCH.writing(self.folder), pa.ipc.new_file(str(self.folder / name), rows.schema) as writer:
            writer.write_batch(rows)
        with (self.folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            return name, file.tell(), digest.hexdigest()

    def read(self, part: WaitingPart) -> pa.RecordBatch:
        if not (path := self.folder / part.file).exists():
            with JOIN_SCRATCH.writing(self.folder):
                file = (partial := path.with_suffix(".partial")).open("wb", buffering=0)
            with file:
                for piece in self._fetch(part):
                    with JOIN_SCRATCH.writing(self.folder):
                        file.write(piece)
            partial.rename(path)
        with pa.memory_map(str(path)) as mapped:
            return pa.ipc.open_file(mapped).get_batch(0)

    def pieces(self, name: str) -> Iterator[bytes]:
        return self._local.pieces(name)

    def drop_others(self, kept: Collection[str], batch: int) -> None:
        """Takes a commit's files and its last batch. Later batches need those, and what they have written."""
        with suppress(OSError):  # the next commit tries again
            for name in self._local.names(WAITING):
                if int(name.partition("-")[0]) <= batch and f"{WAITING}/{Path(name).stem}.arrow" not in kept:
                    self._local.delete(f"{WAITING}/{name}")
