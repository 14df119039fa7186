"""Reads the examples of rejected records that commits have kept."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store

log = logging.getLogger("streamfit")
_NAME = re.compile(r"([0-9]{12})-([0-9]+)-.*\.jsonl")


class StoredReject(BaseModel):
    """One line of a file under `rejects/`."""

    origin: str
    cause: str
    reason: str
    record: str = ""
    count: int = 1
    """Above 1 if it also stands for later records of the same cause."""


class _Attempt(NamedTuple):
    """A try at a commit, and the file of rejects that it wrote."""

    sequence: int
    epoch: int
    file: str | None


def committed_files(store: Store, head: Manifest) -> dict[int, str]:
    """The file of each commit up to `head` that has one, oldest first. Those of failed commits are left out.

    A kept manifest names its file. Files outlive their manifests, and then the last attempt is the one that
    succeeded, unless a newer writer had already taken over.
    """
    kept = {each.sequence: _Attempt(each.sequence, each.epoch, each.rejects) for each in (*store.history(), head)}
    attempts: dict[int, list[_Attempt]] = {sequence: [] for sequence in kept}
    for match in filter(None, map(_NAME.fullmatch, store.root.names("rejects"))):
        attempt = _Attempt(int(match[1]), int(match[2]), f"rejects/{match[0]}")
        attempts.setdefault(attempt.sequence, []).append(attempt)
    files, newest_epoch = {}, 0
    for sequence in sorted(each for each in attempts if each <= head.sequence):
        last = kept.get(sequence) or _last(store, attempts[sequence])
        if last.file and (sequence in kept or last.epoch >= newest_epoch):
            files[sequence] = last.file
        newest_epoch = max(newest_epoch, last.epoch)
    return files


def read_rejects(store: Store, file: str) -> Iterator[StoredReject]:
    """Yields nothing for a file that a running service has just cleared away, and warns of a damaged one."""
    try:
        lines = store.root.read(file).splitlines()
    except FileNotFoundError:
        return
    for number, line in enumerate(lines, 1):
        try:
            yield StoredReject.model_validate_json(line)
        except ValidationError:
            log.warning("Line %d of %s/%s is damaged, and is left out.", number, store.root.uri, file)


def _last(store: Store, attempts: list[_Attempt]) -> _Attempt:
    def order(attempt: _Attempt) -> tuple[int, int]:
        info = store.root.info(str(attempt.file))
        return attempt.epoch, info.modified_ms if info else 0

    return max(attempts, key=order) if len(attempts) > 1 else attempts[0]
