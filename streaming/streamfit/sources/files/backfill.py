"""A finite directory of history, which a job trains once before its live source."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from streamfit.config.sources import DirectorySource
from streamfit.observability.lag import Lag, LagProbe
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.protocol.ranges import BackfillProgress, InputFile, Position
from streamfit.sources.batch import Batch
from streamfit.sources.contract import ADOPT
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch, input_file, logged_batch
from streamfit.sources.files.directory import open_directory
from streamfit.sources.files.selection import Selection
from streamfit.sources.files.tables import current_files, find_tables
from streamfit.store.manifest import Manifest
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class Backfill:
    """Lists the history once in each run. Its batches share the live source's range log, and come first in it."""

    def __init__(self, spark: SparkSession, settings: DirectorySource, decoding: Decoding, root: Folder) -> None:
        self._spark, self._path, self._decoding, self._root = spark, settings.path, decoding, root
        self._selection = Selection(settings)
        try:
            self._folder = open_folder(settings.path, spark.sparkContext)
        except OSError as error:
            raise ConfigError(f"backfill.path: {settings.path} cannot be opened: {error}") from None
        self.name = self._folder.uri
        self.has_more = False
        """Whether `take` is to be called again."""
        self.files: list[InputFile] = []
        """Those that no batch had taken when the run began."""
        self._waiting: deque[InputFile] = deque()
        self._taken: list[tuple[int, Sequence[InputFile]]] = []
        self._bytes_done = self._bytes_left = 0

    def is_due(self, head: Manifest, last: Position) -> bool:
        """Whether any of it is left after `last`, the newest range."""
        is_next = last.batch is None or last.is_in_backfill or (last.backfill is not None and last.source != self.name)
        return is_next and head.backfilled != self.name

    def validate(self, head: Manifest) -> None:
        position = head.position
        if position.is_in_backfill and position.source != self.name:
            raise ConfigError(
                f"The job is part of the way through the backfill of {position.source}, and backfill.path is now "
                f"{self.name}. Undo that, or else {ADOPT}"
            )
        if position.batch is not None and not position.backfill and head.backfilled != self.name:
            raise ConfigError(
                f"The model has already learned from its live source, so the history in {self.name} would come after "
                f"newer rows. Remove [backfill], or else {ADOPT}"
            )
        if self.is_due(head, position) and not self._list() and not position.is_in_backfill:
            raise ConfigError(f"backfill.path: {self.name} has no file to read. Check it, `include` and `exclude`.")

    def sample(self, head: Manifest) -> Batch | None:
        names = [each.name for each in self._list()[: self._selection.max_files]]
        return FileBatch(Position(), self._decoding, head, self._spark, self._folder, names) if names else None

    def resume(self, head: Manifest, last: Position, ranges: Sequence[Position]) -> None:
        """Takes up after the logged `ranges`, of which `last` is the newest."""
        own = [each for each in ranges if each.backfill and each.source == self.name]
        self._taken = [(each.next_batch, each.files) for each in own if each.next_batch > head.position.next_batch]
        self.has_more = self.is_due(head, last)
        if not self.has_more:
            return
        done = [file.name for each in own for file in each.files]
        if removed := sorted({*done} - {*current_files(find_tables(self._spark, self._folder), done)}):
            raise InputError(
                f"The table at {self.name} has replaced {removed[0]} since the backfill trained it, so going on could "
                "train its rows twice. Remove [backfill] to leave the rest out, or else start the job afresh."
            )
        taken = set(done)
        self.files = [each for each in self._list() if each.name not in taken]
        self._waiting = deque(self.files)
        self._bytes_done = _size([file for each in own for file in each.files])
        self._bytes_left = _size(self.files)

    def take(self, batch: int) -> tuple[tuple[InputFile, ...], BackfillProgress]:
        """Returns that batch's files, and what is left after them."""
        waiting = self._waiting
        count = self._selection.batch_length(len(waiting), (each.size or 0 for each in waiting))
        files = tuple(waiting.popleft() for _ in range(min(count, len(waiting))))
        self._taken.append((batch + 1, files))
        self._bytes_done, self._bytes_left = self._bytes_done + _size(files), self._bytes_left - _size(files)
        self.has_more = bool(waiting)
        return files, BackfillProgress(
            files_left=len(waiting), bytes_left=self._bytes_left, bytes_done=self._bytes_done
        )

    def plan(self, position: Position, head: Manifest) -> Batch:
        return logged_batch(position, self._decoding, head, self._spark, self._folder, self._selection.accepts)

    def untrained(self, head: Position) -> list[InputFile]:
        """Another thread may call it."""
        taken = [file for next_batch, files in list(self._taken) if next_batch > head.next_batch for file in files]
        return [*taken, *self._waiting.copy()]

    def _list(self) -> list[InputFile]:
        found = open_directory(self._spark, self._path, self._root, "backfill").walk()
        names = self._selection.ordered(
            {name: info.modified_ms for name, info in found.items() if self._selection.accepts(name)}
        )
        return [input_file(name, found[name]) for name in current_files(find_tables(self._spark, self._folder), names)]


class BackfillLagProbe:
    """Adds the history that is left to the live source's lag."""

    def __init__(self, backfill: Backfill, live: LagProbe) -> None:
        self._backfill, self._live = backfill, live
        self.interval, self.ignored_files, self.close = live.interval, live.ignored_files, live.close

    def measure(self, head: Position) -> Lag | None:
        lag = self._live.measure(head)
        if not (files := self._backfill.untrained(head)):
            return lag
        lag = lag or Lag(None)
        oldest = min(each.modified_ms for each in files) / 1000
        return replace(
            lag,
            oldest=oldest if lag.oldest is None else min(oldest, lag.oldest),
            files=(lag.files or 0) + len(files),
            bytes=(lag.bytes or 0) + _size(files),
        )


def _size(files: Sequence[InputFile]) -> int:
    return sum(each.size or 0 for each in files)
