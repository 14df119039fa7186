"""Reads the logs in a streaming query's checkpoint. No public API gives the running batch's input."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from streamfit_connectors.filesystems.contract import Folder


class DamagedLog(OSError):
    """A part of the checkpoint is missing, or cannot be parsed."""


class LoggedFile(NamedTuple):
    """A file that Spark has listed."""

    uri: str
    modified_ms: int


class QueryLog:
    """A streaming query's checkpoint."""

    def __init__(self, root: Folder, name: str) -> None:
        self._root = root
        self._name = name
        self.uri = f"{root.uri}/{name}"

    def query_id(self) -> str | None:
        """None if it is gone or cannot be read, either of which leaves the checkpoint useless."""
        try:
            return json.loads(self._read("metadata"))["id"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def last_planned(self) -> int | None:
        return max(self._numbers("offsets"), default=None)

    def last_committed(self) -> int | None:
        return max(self._numbers("commits"), default=None)

    def end_offsets(self, batch: int) -> str:
        """Returns the offsets at which a batch ends, as the JSON of the query's one source."""
        with self._parsing(name := f"offsets/{batch}"):
            version, (_, line) = self._lines(name, "v1", "v2")
            return line.partition(":")[2] if version == "v2" else line

    def file_offset(self, batch: int) -> int:
        """Returns the same for a file source, which is -1 until it has had data."""
        with self._parsing(f"offsets/{batch}"):
            return -1 if (line := self.end_offsets(batch)) == "-" else int(json.loads(line)["logOffset"])

    def listed_through(self) -> int:
        """Returns a file source's offset in the newest batch, after a look at whether Spark can go on from there."""
        planned, done = self.last_planned(), self.last_committed()
        has_begun = self._numbers("sources/0") or self._root.info(f"{self._name}/metadata")
        if planned is None and done is None and not has_begun:
            return -1
        if self.query_id() is None or (planned or 0) - (-1 if done is None else done) not in (0, 1):
            raise DamagedLog(f"{self.uri} is not whole.")
        if done is not None:
            with self._parsing(name := f"commits/{done}"):
                json.loads(self._lines(name, "v1", "v2", "v3")[1][0])
        return -1 if planned is None and done is None else self.file_offset(planned or 0)

    def first_offsets(self) -> str | None:
        """Returns where a Kafka source began, as JSON."""
        try:
            return self._read("sources/0/0").rpartition("\n")[2]
        except FileNotFoundError:
            return None

    def files(self, after: int, through: int) -> list[LoggedFile]:
        """A file source's entries between two of its offsets, oldest first. A compacted log holds all earlier ones."""
        found: list[tuple[int, LoggedFile]] = []
        with self._parsing("sources/0"):
            for number in range(through, after, -1):
                try:
                    found += self._entries(f"sources/0/{number}")
                except FileNotFoundError:
                    recent = takewhile(lambda each: each[0] > after, self._entries(self._compacted(number)))
                    found += (each for each in recent if each[0] <= number)
                    break
        return [file for _, file in reversed(found)]

    def delete(self) -> None:
        self._root.delete(self._name)

    @contextmanager
    def _parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise DamagedLog(f"{self.uri}/{name} cannot be read: {error}") from None

    def _compacted(self, number: int) -> str:
        if self._root.info(f"{self._name}/sources/0/{number}.compact"):
            return f"sources/0/{number}.compact"
        latest = max(self._numbers("sources/0", ".compact"), default=-1)
        return f"sources/0/{max(latest, number)}.compact"

    def _entries(self, name: str) -> Iterator[tuple[int, LoggedFile]]:
        """Newest first, so that months of history are not parsed for the sake of the last batch."""
        for entry in map(json.loads, reversed(self._lines(name, "v1")[1])):
            yield entry["batchId"], LoggedFile(plain_uri(entry["path"]), entry["timestamp"])

    def _numbers(self, folder: str, suffix: str = "") -> list[int]:
        names = (name for name in self._root.names(f"{self._name}/{folder}") if name.endswith(suffix))
        return [int(stem) for name in names if (stem := name.removesuffix(suffix)).isdecimal()]

    def _lines(self, name: str, *known: str) -> tuple[str, list[str]]:
        version, *lines = self._read(name).split("\n")
        if version not in known:
            raise ValueError(f"it has version {version[:20]!r}, and streamfit reads {' and '.join(known)}.")
        return version, lines

    def _read(self, name: str) -> str:
        return self._root.read(f"{self._name}/{name}").decode().strip()


def plain_uri(escaped: str) -> str:
    """As Hadoop prints a path."""
    return unquote(escaped).replace(":///", ":/", 1)
