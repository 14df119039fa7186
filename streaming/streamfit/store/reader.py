"""Reads a checkpoint root. It takes no epoch, so it is safe beside a running service."""

from __future__ import annotations

import hashlib
import re

from streamfit.protocol.errors import ConfigError
from streamfit.store import deltas
from streamfit.store.manifest import NOTHING, DamagedCommit, Manifest
from streamfit_connectors.filesystems.contract import Folder

_COMMIT = re.compile(r"([0-9]{12})\.json")
_READ_TRIES = 10


def commit_name(sequence: int) -> str:
    return f"commits/{sequence:012}.json"


class Store:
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

    def parts(self, manifest: Manifest) -> dict[str, bytes]:
        """The model and training parts, with any deltas applied. Nothing is used that does not match its hash."""
        whole = {}
        for kind in deltas.KINDS if manifest.parts else ():
            full, *later = deltas.chain(manifest.parts, kind)
            whole[kind] = self._part(manifest, full)
            if later:
                whole[kind] = deltas.applied(whole[kind], (self._part(manifest, name) for name in later))
        return whole

    def _part(self, manifest: Manifest, name: str) -> bytes:
        part = manifest.parts[name]
        place = f"{self.root.uri}/{part.file}, a part of commit {manifest.sequence},"
        try:
            data = self.root.read(part.file)
        except FileNotFoundError:
            raise DamagedCommit(f"{place} is missing.") from None
        if hashlib.sha256(data).hexdigest() != part.sha256:
            raise DamagedCommit(f"{place} {'is cut short' if len(data) < part.size else 'has been altered'}.")
        return data

    def latest(self) -> tuple[Manifest, dict[str, bytes]]:
        """The head with its parts, even if a writer is replacing them."""
        head = self.head()
        for _ in range(_READ_TRIES):
            try:
                return head, self.parts(head)
            except DamagedCommit:
                if head == (head := self.head()):
                    raise
        return head, self.parts(head)
