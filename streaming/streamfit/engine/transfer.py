"""Moves model state between the nodes and storage in bounded pieces, so that the driver never holds a whole model."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from streamfit.cluster.nodes import Cluster, Node
from streamfit.protocol.errors import ClusterError
from streamfit.protocol.training import BASE, ReadSnapshot, ReleaseSnapshot, TakeSnapshot, WriteFile
from streamfit.store.manifest import Manifest, ModelRecord, Part
from streamfit_connectors.filesystems.contract import PIECE_BYTES


class ChiefSnapshot:
    """A copy of the state that the chief keeps until it is released. Any thread may read it, and more than once."""

    def __init__(self, cluster: Cluster, name: str, model: ModelRecord, delta: int | None) -> None:
        self._cluster = cluster
        self._id = uuid.uuid4().hex
        self._sizes = cluster.command(cluster.chief, TakeSnapshot(self._id, delta, name))
        self.name, self.model = name, model
        self.parts: dict[str, Part] | None = None
        """Those of its commit, once it has one."""

    def contents(self) -> dict[str, Iterator[bytes]]:
        return {part: self._pieces(part) for part in self._sizes}

    def release(self, commit: Manifest | None = None) -> None:
        self.parts = commit.accounts[self.name].parts if commit else None
        with suppress(ClusterError):  # the next command finds that out, and the commit stands
            self._cluster.ask(self._cluster.chief, ReleaseSnapshot(self._id, self.name))

    def _pieces(self, part: str) -> Iterator[bytes]:
        """Each piece has a request and a deadline of its own, so slow storage is not blamed on the node."""
        for start in range(0, self._sizes[part], PIECE_BYTES):
            yield b"".join(
                self._cluster.download(self._cluster.chief, ReadSnapshot(self._id, part, start, PIECE_BYTES, self.name))
            )


class LineupSnapshot:
    """The snapshots of all models that one commit holds."""

    def __init__(self, snapshots: Sequence[ChiefSnapshot]) -> None:
        self._snapshots = {each.name: each for each in snapshots}
        self.models: Mapping[str, ModelRecord] = {each.name: each.model for each in snapshots}

    def contents(self, model: str) -> dict[str, Iterator[bytes]]:
        return self._snapshots[model].contents()

    def release(self, commit: Manifest) -> None:
        for each in self._snapshots.values():
            each.release(commit)


def send_files(
    cluster: Cluster, files: Mapping[str, Iterable[bytes]], nodes: Sequence[Node], model: str = BASE
) -> None:
    """Writes the files on those nodes. Each is read once, and an error in reading it passes as it is."""

    def send(request: WriteFile, piece: bytes, node: Node) -> None:
        if node in nodes:
            cluster.upload(node, request, [piece])

    for name, pieces in files.items():
        cluster.each(partial(send, WriteFile(name, False, model), b""))
        for piece in pieces:
            cluster.each(partial(send, WriteFile(name, True, model), piece))
