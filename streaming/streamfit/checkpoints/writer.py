"""Commits to a checkpoint root, and fences off every earlier writer."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import socket
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from streamfit.checkpoints import retention
from streamfit.checkpoints.manifest import Manifest, Part
from streamfit.checkpoints.store import Store, commit_name
from streamfit.config.settings import CheckpointSettings
from streamfit.errors import Superseded

log = logging.getLogger("streamfit")
_WRITTEN = re.compile(r"(?P<sequence>[0-9]{12})-(?P<epoch>[0-9]+)-.*")


class Writer:
    """Every file but a commit has its writer's epoch in its name, and no name is used twice."""

    def __init__(self, store: Store, settings: CheckpointSettings) -> None:
        self.store = store
        self._root = store.root
        self._settings = settings
        self.epoch = self._claim_epoch()
        self.reload()

    def reload(self) -> None:
        """Learns the head again, as is needed after a commit of unknown outcome."""
        # An older writer may have checked its epoch already, and a rename that timed out may be on its way.
        for name in self._own_or_older("staged"):
            self._root.delete(name)
        self.head = self.store.head()
        self._kept = self.store.history()
        self.require_newest()
        self._rejects = deque(self._own_or_older("rejects"))
        self._swept = False

    def commit(
        self, manifest: Manifest, parts: Mapping[str, bytes] | None = None, rejects: Sequence[Any] = ()
    ) -> Manifest:
        """Makes `manifest` the head's successor. Without `parts` it keeps those that it names."""
        sequence = self.head.sequence + 1
        stem = f"{sequence:012}-{self.epoch}-{uuid.uuid4().hex[:8]}"
        manifest = manifest.model_copy(
            update={
                "sequence": sequence,
                "parent": self.head.sequence or None,
                "epoch": self.epoch,
                "time": time.time(),
                "parts": self._write_parts(stem, parts) if parts else manifest.parts,
                "rejects": self._write_rejects(stem, rejects) if rejects else None,
            }
        )
        self._root.create(f"staged/{stem}.json", manifest.to_bytes())
        self.require_newest()
        try:
            self._root.publish(f"staged/{stem}.json", commit_name(sequence))
        except (FileExistsError, FileNotFoundError):
            self.require_newest()
            raise
        self.head = manifest
        self._kept.append(manifest)
        self._clear_away()
        return manifest

    def require_newest(self) -> None:
        if (newest := max(self._epochs(), default=0)) > self.epoch:
            who = "Another driver"
            with suppress(OSError, ValueError, KeyError):
                who += f" on {json.loads(self._root.read(epoch_name(newest)))['host']}"
            raise Superseded(
                f"{who} has taken over {self._root.uri} (epoch {newest}; this one has {self.epoch}), "
                "so this driver commits nothing more."
            )

    def _claim_epoch(self) -> int:
        while True:
            epoch = max(self._epochs(), default=0) + 1
            try:
                self._root.create(epoch_name(epoch), json.dumps({"host": socket.gethostname()}).encode())
            except FileExistsError:  # another writer got there first
                if epoch not in self._epochs():
                    raise
            else:
                return epoch

    def _epochs(self) -> list[int]:
        return epochs(self.store)

    def _write_parts(self, stem: str, parts: Mapping[str, bytes]) -> dict[str, Part]:
        written = {}
        for name, data in parts.items():
            file = f"parts/{stem}-{name}.safetensors"
            self._root.create(file, data)
            written[name] = Part(file=file, size=len(data), sha256=hashlib.sha256(data).hexdigest())
        return written

    def _write_rejects(self, stem: str, rejects: Sequence[Any]) -> str:
        file = f"rejects/{stem}.jsonl"
        lines = "".join(f"{json.dumps(reject, ensure_ascii=False)}\n" for reject in rejects)
        self._root.create(file, lines.encode(errors="replace"))
        self._rejects.append(file)
        return file

    def _clear_away(self) -> None:
        """The commit stands whatever happens here. Manifests go first, so that none names a missing part."""
        try:
            keep = retention.kept(self._kept, self._settings)
            dropped = [each for each in self._kept if each.sequence not in keep]
            for manifest in dropped:
                self._root.delete(commit_name(manifest.sequence))
            self._kept = [each for each in self._kept if each.sequence in keep]
            unused = _files(dropped) if self._swept else set(self._own_or_older("parts"))
            for file in unused - _files(self._kept):
                self._root.delete(file)
            if not self._swept:
                self._sweep()
            while len(self._rejects) > self._settings.keep_rejects:
                self._root.delete(self._rejects.popleft())
        except OSError as error:
            self._swept = False
            log.warning("Old checkpoints could not be deleted, and will be tried again: %s", error)

    def _sweep(self) -> None:
        """Removes what crashed writers and failed commits left behind."""
        for name in self._root.names("epochs"):
            if (number := name.partition(".")[0]).isdecimal() and int(number) < self.epoch:
                self._root.delete(f"epochs/{name}")
        named = {each.sequence: each.rejects for each in self._kept}
        for file in list(self._rejects):
            if named.get(int(file.removeprefix("rejects/")[:12]), file) != file:
                self._root.delete(file)
                self._rejects.remove(file)
        self._swept = True

    def _own_or_older(self, folder: str) -> list[str]:
        matches = filter(None, map(_WRITTEN.fullmatch, self._root.names(folder)))
        return [f"{folder}/{match[0]}" for match in matches if int(match["epoch"]) <= self.epoch]


def epochs(store: Store) -> list[int]:
    return [int(name) for name in store.root.names("epochs") if name.isdecimal()]


def epoch_name(epoch: int) -> str:
    return f"epochs/{epoch:09}"


def _files(manifests: Sequence[Manifest]) -> set[str]:
    return {part.file for manifest in manifests for part in manifest.parts.values()}
