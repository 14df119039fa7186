"""A node's side of state transfer: the frozen copy that a commit reads, and the files that a restore sends."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from streamfit.cluster.transport import MESSAGE_BYTES, Handlers
from streamfit.protocol.disks import EXECUTOR_SCRATCH
from streamfit.protocol.errors import ClusterError
from streamfit.protocol.messages import Pieces
from streamfit.protocol.training import DeleteFiles, ReadSnapshot, ReleaseSnapshot, WriteFile
from streamfit.store.tensor_files import StoredTensors, TensorFile


class Snapshots:
    """Holds at most one snapshot. Other threads read it while training goes on."""

    def __init__(self) -> None:
        self._held: dict[str, dict[str, TensorFile]] = {}

    def handlers(self) -> Handlers:
        return {ReadSnapshot: self._read, ReleaseSnapshot: self._release}

    def clear(self) -> None:
        self._held.clear()

    def hold(self, snapshot_id: str, parts: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, int]:
        """Returns each part's size as a file."""
        files = {name: TensorFile(arrays) for name, arrays in parts.items()}
        self._held = {snapshot_id: files}
        return {name: file.size for name, file in files.items()}

    def _read(self, request: ReadSnapshot) -> Pieces:
        if not (files := self._held.get(request.snapshot_id)):
            raise ClusterError("The chief no longer holds the state that was to be committed.")
        file = files[request.part]
        end = min(request.start + request.size, file.size)
        return (file.read(at, min(MESSAGE_BYTES, end - at)) for at in range(request.start, end, MESSAGE_BYTES))

    def _release(self, request: ReleaseSnapshot) -> None:
        self._held.pop(request.snapshot_id, None)


class ReceivedFiles:
    """The parts or the `warm_start` file that the driver has sent. They lie on disk, to be read a tensor at a time."""

    def __init__(self, scratch: Path, model: str) -> None:
        self._scratch = scratch
        self.folder = scratch / f"received-{model}"

    def handlers(self) -> Handlers:
        return {WriteFile: self._write, DeleteFiles: lambda _: shutil.rmtree(self.folder, ignore_errors=True)}

    def tensors(self, parts: Sequence[str]) -> StoredTensors:
        return StoredTensors({name: self.folder / name for name in parts})

    def _write(self, request: WriteFile, pieces: Pieces) -> None:
        content = list(pieces)  # so that a broken connection is not blamed on the disk
        with EXECUTOR_SCRATCH.writing(self._scratch.parent):
            self.folder.mkdir(exist_ok=True)
            with (self.folder / request.name).open("ab" if request.appends else "wb") as file:
                file.writelines(content)
