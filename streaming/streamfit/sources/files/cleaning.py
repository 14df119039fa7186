"""Deletes or archives a directory's files, some time after the commit that trained them."""

from __future__ import annotations

import logging
import posixpath
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from streamfit.config.sources import DirectorySource
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import InputFile, Position
from streamfit.sources.files.batch import look_up
from streamfit.sources.files.directory import is_finished
from streamfit.sources.files.tables import find_tables
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.ranges import RangeLog
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder, relative_to

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger("streamfit")

_PAUSE_SECONDS = 1.0
_MOST_SECONDS = 5.0
"""Of one round, after which the source looks at its stream again."""
EMPTY_FOLDER_SECONDS = 3600.0
"""How long a folder stays after its last file has gone, as its writer may still be using it."""
_MARKERS = ("_SUCCESS", "._SUCCESS.crc")


class DirectoryCleaner:
    """Removes a file only as it was trained. One that has changed, was never trained or belongs to a table stays."""

    def __init__(self, spark: SparkSession, folder: Folder, settings: DirectorySource, ranges: RangeLog) -> None:
        self._folder, self._ranges, self._delay = folder, ranges, settings.clean_after
        self._tables = find_tables(spark, folder)
        self._archive = _Archive(spark, folder, settings.archive) if settings.archive else None
        self._token: FencingToken | None = None
        self._lock = threading.Lock()
        self._batches: deque[tuple[int, Sequence[InputFile]]] = deque()
        self._commits: deque[tuple[float, int]] = deque()
        """The times of commits that are not yet old enough, each with the batch that follows it."""
        self._durable: int | None = None
        self._old_enough = 0
        self._emptied: dict[str, float] = {}
        self._next_round, self._has_warned = 0.0, False
        self.spared: set[str] = set()
        self.until = 0
        """All batches before this one have been dealt with."""
        self.files_done = 0

    def validate(self) -> None:
        if table := self._tables.enclosing():
            raise ConfigError(f"source.clean: {table.uri} is a table or a stream's output, which owns its files.")
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            self._folder.create(probe, b"")
            if self._archive:
                self._archive.take(probe)
                self._archive.folder.delete(probe)
        except OSError as error:
            raise ConfigError(f"source.clean: files cannot be moved out of {self._folder.uri}: {error}") from None
        finally:
            with suppress(OSError):
                self._folder.delete(probe)

    def resume(self, commits: Iterable[Manifest], token: FencingToken) -> None:
        """`commits` are the kept ones, of which the head is the last."""
        self._token = token
        for commit in commits:
            self.committed(commit)

    def note(self, position: Position) -> None:
        self._batches.append((position.next_batch, position.files))

    def committed(self, head: Manifest) -> None:
        """It does not block."""
        self._commits.append((head.time, head.position.next_batch))
        self._durable = None if head.replay else head.position.next_batch  # a replay may be undone or made again

    def clean(self, is_last: bool = False) -> None:
        """Removes what is due. A failure is reported, and the next round tries again."""
        if not self._token or (time.monotonic() < self._next_round and not is_last):
            return
        with self._lock:
            try:
                self._round(self._token, time.monotonic() + _MOST_SECONDS)
                self._has_warned = False
            except OSError as error:
                if not self._has_warned:
                    log.warning("Trained files could not be cleaned away, and will be tried again: %s", error)
                self._has_warned = True
            self._next_round = time.monotonic() + _PAUSE_SECONDS

    def _round(self, token: FencingToken, deadline: float) -> None:
        while self._commits and self._commits[0][0] + self._delay <= time.time():
            self._old_enough = max(self._old_enough, self._commits.popleft()[1])
        due = min(self._old_enough, self._durable or 0)
        if self._batches and self._batches[0][0] <= due:
            self.spared |= self._ranges.spared(range(self.until, due))
        while self._batches and self._batches[0][0] <= due and time.monotonic() < deadline:
            token.require_newest()  # or a replay may need them
            next_batch, files = self._batches[0]
            self._remove(files)
            self._batches.popleft()
            self.until, self.files_done = next_batch, self.files_done + len(files)
        for name in [name for name, since in self._emptied.items() if since + EMPTY_FOLDER_SECONDS <= time.time()]:
            self._remove_folder(name)
            del self._emptied[name]

    def _remove(self, files: Sequence[InputFile]) -> None:
        self.spared.update(each.name for each in files if each.is_spared)
        of_tables = {name for own in self._tables.group([each.name for each in files]).values() for name in own}
        for file in (each for each in files if each.name not in self.spared and each.name not in of_tables):
            info = look_up(self._folder, file.name)
            folder, name = posixpath.split(file.name)
            if not info and folder and folder not in self._emptied and (own := look_up(self._folder, folder)):
                self._emptied[folder] = own.modified_ms / 1000  # an earlier run has removed the file
            if not info or info.modified_ms != file.modified_ms or file.size not in (None, info.size):
                continue
            try:
                self._archive.take(file.name) if self._archive else self._folder.delete(file.name)
            except PermissionError as error:
                log.warning("%s/%s is trained, and cannot be cleaned away: %s", self._folder.uri, file.name, error)
                continue
            if self._folder.local_path(""):
                self._folder.delete(posixpath.join(folder, f".{name}.crc"))
            if folder:
                self._emptied[folder] = time.time()

    def _remove_folder(self, name: str) -> None:
        """Each one makes every listing longer."""
        while name and set(left := self._folder.names(name)) <= set(_MARKERS):
            for marker in left:
                self._folder.delete(f"{name}/{marker}")
            if not self._folder.delete_if_empty(name):
                break
            name = posixpath.dirname(name)

    def forget(self, known: Collection[str]) -> None:
        self.spared.intersection_update(known)
        self.files_done = 0


class _Archive:
    """A directory on the source's file system, to which files are renamed under their own names."""

    def __init__(self, spark: SparkSession, source: Folder, location: str) -> None:
        self.folder = open_folder(location, spark.sparkContext)
        paths = [relative_to("/", each.uri) for each in (source, self.folder)]
        systems = {each.uri.removesuffix(path) for each, path in zip((source, self.folder), paths, strict=True)}
        if len(systems) > 1:
            raise ConfigError(f"source.archive: {self.folder.uri} must be on the file system of {source.uri}.")
        if f"{paths[1]}/".startswith(f"{paths[0]}/") and is_finished(paths[1].removeprefix(paths[0])):
            raise ConfigError(
                f"source.archive: {self.folder.uri} lies inside the source, and would be read as input. Move it, or "
                "start its name with `_`."
            )
        self._both = open_folder(systems.pop(), spark.sparkContext)
        self._source, self._target = paths

    def take(self, name: str) -> None:
        source, target = f"{self._source}/{name}", f"{self._target}/{name}"
        try:
            self._both.publish(source, target)
        except FileExistsError:
            if self._both.info(target) == self._both.info(source):  # an earlier try was cut short
                self._both.delete(source)
            else:
                self._both.publish(source, f"{target}.{uuid.uuid4().hex[:8]}")
