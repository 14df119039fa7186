"""What is asked of a table's log."""

from __future__ import annotations

from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Protocol

from streamfit_connectors.filesystems.contract import Folder


@dataclass(frozen=True)
class Snapshot:
    """A table's files as of its last commit, named from its root. A file in none of these sets is uncommitted."""

    live: Set[str] = frozenset()
    replaced: Set[str] = frozenset()
    """Removed by a commit that added other files, which may hold the same rows."""
    deleted: Set[str] = frozenset()
    """Removed with nothing in their place."""
    patched: Set[str] = frozenset()
    """Live, but other files delete or update some of their rows."""
    untraced: Set[str] = frozenset()
    """Live, and added by a commit that the log no longer has, so it may have been a rewrite."""


class TableLog(Protocol):
    """Reads which files are a table's data. For one thread at a time."""

    format: str

    def __init__(self, root: Folder) -> None: ...

    @staticmethod
    def is_at(folder: Folder, prefix: str) -> bool:
        """Whether such a table has its root at `prefix`, which is empty or ends in "/"."""

    def governs(self, name: str) -> bool:
        """Whether the log decides if this file is data. Any other is an ordinary file."""

    def snapshot(self, names: Collection[str]) -> Snapshot:
        """Reads the log anew. The result covers at least `names`, and holds until the next call."""
