"""Reads a checkpoint root. It claims no fencing token, so it is safe beside a running service."""

from __future__ import annotations

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator

from streamfit.protocol.errors import ConfigError
from streamfit.store.manifest import NOTHING, DamagedCommit, Manifest, Part
from streamfit.store.waiting import WaitingPart
from streamfit_connectors.filesystems.contract import Folder

_COMMIT = re.compile(r"([0-9]{12})\.json")
_READ_TRIES = 10


def commit_name(sequence: int) -> str:
    return f"commits/{sequence:012}.json"


class Store:
    """The commits under a checkpoint root."""

    def __init__(self, root: Folder) -> None:
        self.root = root

    def sequences(self) -> list[int]:
        return [int(match[1]) for name in self.root.names("commits") if (match := _COMMIT.fullmatch(name))]

    def manifest(self, sequence: int) -> Manifest:
        name = commit_name(sequence)
        place = f"{self.root.uri}/{name}"
        manifest = Manifest.from_bytes(self.root.read(name), place)
        if manifest.sequence != sequence:
            raise DamagedCommit(f"{place} is damaged (it calls itself commit {manifest.sequence}).")
        return manifest

    def head(self) -> Manifest:
        for _ in range(_READ_TRIES):
            try:
                return self.manifest(sequences[-1]) if (sequences := self.sequences()) else NOTHING
            except FileNotFoundError:  # a writer has moved on and cleared it away
                continue
        raise OSError(f"The commits under {self.root.uri} vanish faster than they can be read.")

    def require_no_lost_commits(self) -> None:
        """Refuses a root with no commit whose parts show that it has had several."""
        if any(re.match("0*([2-9]|[1-9][0-9]+)-", name) for name in self.root.names("parts")) and not self.sequences():
            uri = self.root.uri
            raise ConfigError(
                f"{uri}/parts has a model's tensors, but there is no commit that names them. Restore {uri}/commits, "
                f"or delete {uri} to train a new model from the start of the source."
            )

    def history(self) -> list[Manifest]:
        """The kept commits that can be read, oldest first."""
        manifests = []
        for sequence in self.sequences():
            try:
                manifests.append(self.manifest(sequence))
            except (FileNotFoundError, DamagedCommit):
                continue
        return manifests

    def parts(self, manifest: Manifest, model: str | None = None) -> dict[str, Iterator[bytes]]:
        """Each part of the champion or of that model, in bounded pieces.

        None may be used before its end, where a wrong hash raises DamagedCommit.
        """
        parts = manifest.accounts[model or manifest.name].parts
        return {name: self.pieces(manifest, part) for name, part in parts.items()}

    def verify(self, manifest: Manifest) -> None:
        """Raises DamagedCommit unless every part matches its hash."""
        self.verify_waiting(manifest)
        for pieces in (each for model in manifest.accounts for each in self.parts(manifest, model).values()):
            for _ in pieces:
                pass

    def verify_waiting(self, manifest: Manifest) -> None:
        """Waiting events are many, so their sizes must do."""
        for part in manifest.join.files() if manifest.join else ():
            if not (info := self.root.info(part.file)) or info.size != part.size:
                deque(self.pieces(manifest, part), maxlen=0)  # it says what is wrong

    def latest(self, read: Callable[[Manifest], object] | None = None) -> Manifest:
        """Returns the head once its parts are verified, or `read`. It follows a writer that replaces them meanwhile."""
        read, head = read or self.verify, self.head()
        for _ in range(_READ_TRIES):
            try:
                read(head)
                return head
            except (DamagedCommit, FileNotFoundError):
                if head == (head := self.head()):
                    raise
        read(head)
        return head

    def pieces(self, manifest: Manifest, part: Part | WaitingPart) -> Iterator[bytes]:
        place = f"{self.root.uri}/{part.file}, a part of commit {manifest.sequence},"
        digest, size = hashlib.sha256(), 0
        try:
            for piece in self.root.pieces(part.file):
                digest.update(piece)
                size += len(piece)
                yield piece
        except FileNotFoundError:
            if manifest.sequence not in self.sequences():
                raise FileNotFoundError(f"{place} was cleared away with its commit before it had been read.") from None
            raise DamagedCommit(f"{place} is missing.") from None
        if digest.hexdigest() != part.sha256:
            raise DamagedCommit(f"{place} {'is cut short' if size < part.size else 'has been altered'}.")
