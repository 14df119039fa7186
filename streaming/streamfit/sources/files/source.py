"""A directory of dropped files as a source. Spark only lists it, and our tasks read the files."""

from __future__ import annotations

import logging
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from streamfit.config.sources import DirectorySource
from streamfit.protocol.errors import ConfigError, SourceError, StreamfitError
from streamfit.protocol.ranges import RANGE_LOG, InputFile, Position
from streamfit.sources.backfill import Backfill
from streamfit.sources.batch import Batch
from streamfit.sources.contract import ADOPT
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch, input_file, logged_batch, look_up
from streamfit.sources.files.cleaning import DirectoryCleaner
from streamfit.sources.files.directory import listed_files, listing_session, listing_stream
from streamfit.sources.files.lag import DirectoryLagProbe
from streamfit.sources.files.selection import Selection
from streamfit.sources.files.tables import RECHECK_SECONDS, TableGuard, commit_states, find_tables
from streamfit.sources.query import Query, query_log
from streamfit.sources.replayable import Piece, ReplayableSource
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.ranges import FilesBefore, RangeLog
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder, is_gone
from streamfit_connectors.spark.logs import DamagedLog, QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger("streamfit")
FILES_FORGOTTEN = 1000
"""The fewest cleaned files for which the logs are cut and the query is started anew."""
_FILES_OF_A_TRIGGER = 1000
"""Spark lists about this many at a time, for several batches. Its planning and logs cost more than a small batch."""


class FileSource(ReplayableSource):
    """The range log says which files have been read, so one that Spark lists again is passed over."""

    def __init__(
        self,
        spark: SparkSession,
        decoding: Decoding,
        store: Store,
        generation: int,
        trigger: float | None,
        folder: Folder,
        settings: DirectorySource,
        backfill: Backfill | None,
    ) -> None:
        super().__init__(spark, decoding, store, generation, trigger, backfill)
        if folder.local_path(""):  # a Spark job would look at the files that a trigger has listed
            self._spark.conf.set("spark.sql.sources.parallelPartitionDiscovery.threshold", str(2**31 - 1))
        self._listing_session = listing_session(self._spark)
        self.name = folder.uri
        self._folder = folder
        self._selection = Selection(settings)
        self.is_selective |= bool(settings.include or settings.exclude)
        self._cleaner = None if settings.clean == "off" else DirectoryCleaner(spark, folder, settings, self.ranges)
        self._history: set[str] = set()
        """The files of the backfill that also lie in this directory."""
        self._log = query_log(store.root, generation)
        self._logged: dict[str, tuple[int, int]] = {}
        """Each file of the range log, with its batch and its date."""
        self._read_to = -1
        """The offset up to which Spark's listings have been taken in."""
        self._unsubmitted: dict[str, int] = {}
        self._next_recheck = 0.0
        self._guard = TableGuard(find_tables(spark, folder), folder, lambda _: self._logged)
        committed = commit_states(spark, folder, may_follow_sink=True)
        self.lag_probe = self._with_backfill(DirectoryLagProbe(folder, self._accepts, self._trained_by, committed))

    def validate(self, head: Manifest) -> None:
        super().validate(head)
        if head.position.batch is not None and not self.label_name and not self.ranges.reaches(head.position.batch):
            self._files_before_range_log(head.position)
        if self._cleaner:
            self._cleaner.validate()

    def sample_of_stream(self, head: Manifest, is_latest: bool) -> Batch | None:
        names = self._selection.listed(self._folder, self._guard)[:: -1 if is_latest else 1][
            : self._selection.max_files
        ]
        return FileBatch(Position(), self._decoding, head, self._spark, self._folder, names) if names else None

    def read_log(self, head: Manifest, token: FencingToken, whole: bool = False) -> list[Position]:
        position = head.position
        ranges = self._open_log(head, token, 0)
        if not ranges and position.batch is None:
            self._log.delete()  # it may have listed another directory
        elif not ranges or ranges[-1].next_batch < position.next_batch:
            ranges = [self._files_before_range_log(position)]
            self.ranges.append(ranges[0], first=0)
        return ranges

    def follow(self, head: Manifest, ranges: Sequence[Position], token: FencingToken) -> list[Position]:
        for each in ranges:
            self._note_history(each.source, each.files) if each.backfill else self._note(each)
        later = super().follow(head, ranges, token)
        if self.backfill:
            self._note_history(self.backfill.name, self.backfill.files)
        if self._cleaner:
            commits = (each for each in self._store.history() if each.position.generation == head.position.generation)
            self._cleaner.resume([*commits, head], token)
        return later

    def look(self) -> list[Piece]:
        self.require_reachable()
        present = self._folder.walk()
        dates = self._new({name: info.modified_ms for name, info in present.items()})
        names, deferred = self._guard.admit(self._selection.ordered(dates), self._last)
        groups = list(self._batches(names)) or [[]] * (deferred != self._last.deferred)
        infos = {name: present.get(name) for name in names}
        return [
            {"files": tuple(input_file(name, infos[name]) for name in each), "deferred": deferred} for each in groups
        ]

    def rest(self) -> Piece:
        return {"deferred": self._last.deferred}

    def took(self, position: Position) -> None:
        super().took(position)
        if not position.backfill:
            self._note(position)

    def require_reachable(self) -> None:
        if is_gone(self._folder):
            raise SourceError(f"{self.name} does not exist any more.")

    def plan(self, position: Position, head: Manifest) -> Batch:
        return logged_batch(position, self._decoding, head, self._spark, self._folder, self._selection.accepts)

    def committed(self, head: Manifest) -> None:
        if self._cleaner:
            self._cleaner.committed(head)

    def stop(self) -> None:
        super().stop()
        if self._cleaner:
            with suppress(StreamfitError):  # another driver has taken over
                self._cleaner.clean(is_last=True)

    def _poll_stream(self, query: Query) -> bool:
        try:
            has_ended = query.has_ended()
        except Exception:
            if query.failed_at_once:
                self._discard_checkpoint("Spark could not go on from it")
            raise
        if self._unsubmitted:
            with self._planning:
                self._submit_new({})
        if self._last.deferred and (has_ended or time.monotonic() > self._next_recheck):
            self._next_recheck = time.monotonic() + RECHECK_SECONDS
            with self._planning, suppress(OSError):  # lag shows it, and the next look may succeed
                if self._guard.has_ready(self._last):  # a table's commit gives Spark no new file
                    self._submit_files(())
        # A query that is to end with the present backlog would take up later files if it began again.
        if self.clean() and self._trigger is not None:
            self.start(self._submit)
        return has_ended

    def clean(self) -> bool:
        """Cleans what is due, and returns whether it is time to forget the files that have gone."""
        if not self._cleaner:
            return False
        self._cleaner.clean()
        return self._cleaner.files_done >= max(FILES_FORGOTTEN, len(self._logged) // 2)

    def _files_before(self, present: Container[str], batch: int) -> list[InputFile]:
        spared = self._cleaner.spared if self._cleaner else ()
        files = [
            InputFile(name=name, size=None, modified_ms=modified_ms, is_spared=name in spared)
            for name, (next_batch, modified_ms) in self._logged.items()
            if next_batch <= batch and name in present
        ]
        history = sorted(name for name in self._history if name in present)
        return files + [InputFile(name=name, size=None, modified_ms=0, is_spared=True) for name in history]

    def _forget(self, present: Container[str], until: int) -> None:
        self._logged = {name: each for name, each in self._logged.items() if each[0] > until or name in present}
        if self._cleaner:
            self._cleaner.forget(self._logged)

    def _open_stream(self) -> tuple[DataFrame, QueryLog]:
        if self.clean():
            self._log.delete()  # no query is running, but one could have listed a file before it went
            forget_cleaned(self.ranges, {None: self})
        try:
            self._read_to = self._log.listed_through()
            listed = listed_files(self._log, self._folder, -1, self._read_to)
        except DamagedLog as error:
            self._discard_checkpoint(str(error))
            self._read_to, listed = -1, {}
        self._unsubmitted = self._new(listed)  # Spark's checkpoint is ahead of the range log
        # Or it is far behind, and would take many triggers for files that are only to be passed over.
        unlisted = self._logged.keys() - listed.keys()
        limit = self._selection.max_files * -(-_FILES_OF_A_TRIGGER // self._selection.max_files)
        is_far_behind = len(unlisted) > limit and len(unlisted & self._folder.walk().keys()) > limit
        takes_all = is_far_behind or self._selection.is_by_path or bool(self._history)  # Spark's own order is by date
        return listing_stream(self._listing_session, self._folder, None if takes_all else limit), self._log

    def _discover(self, log: QueryLog, number: int, frame: DataFrame) -> None:
        end = log.file_offset(number)
        # Spark's offsets start again if its checkpoint was deleted after `_open_stream` had looked at it.
        self._submit_new(listed_files(log, self._folder, min(self._read_to, max(end - 1, -1)), end))
        self._read_to = end

    def _submit_new(self, listed: dict[str, int]) -> None:
        earlier, self._unsubmitted = self._unsubmitted, {}
        for group in [earlier | listed] if self._selection.is_by_path else [earlier, listed]:
            for names in self._batches(self._selection.ordered(self._new(group))):
                self._submit_files(names)

    def _batches(self, names: Sequence[str]) -> Iterator[list[str]]:
        waiting = list(names)
        while waiting:
            sizes = (info.size if (info := look_up(self._folder, name)) else 0 for name in waiting)
            count = self._selection.batch_length(len(waiting), sizes)
            yield waiting[:count]
            del waiting[:count]

    def _accepts(self, name: str) -> bool:
        return self._selection.accepts(name) and name not in self._history

    def _new(self, listed: dict[str, int]) -> dict[str, int]:
        """No glob keeps Spark out of a folder such as `_metadata`. A name outside the folder is reported as lost."""
        deferred = set(self._last.deferred)
        unread = (name for name in listed if name not in self._logged and name not in deferred)
        return {name: listed[name] for name in unread if self._accepts(name) or name.startswith("/")}

    def _submit_files(self, listed: Sequence[str]) -> None:
        names, deferred = self._guard.admit(listed, self._last)
        if names or deferred != self._last.deferred:
            files = tuple(input_file(name, look_up(self._folder, name)) for name in names)
            self._submit_range(self.next_range(files=files, deferred=deferred))

    def _note(self, position: Position) -> None:
        self._logged.update((file.name, (position.next_batch, file.modified_ms)) for file in position.files)
        if self._cleaner:
            self._cleaner.note(position)

    def _note_history(self, source: str | None, files: Sequence[InputFile]) -> None:
        uris = (f"{source}/{file.name}" for file in files)
        self._history.update(uri.removeprefix(f"{self.name}/") for uri in uris if uri.startswith(f"{self.name}/"))

    def _trained_by(self, head: Position, name: str) -> int | None:
        next_batch, modified_ms = self._logged.get(name, (None, None))
        return modified_ms if next_batch is not None and next_batch <= head.next_batch else None

    def _files_before_range_log(self, position: Position) -> Position:
        """Returns one range for all that an earlier release has trained, which only Spark's checkpoint records."""
        if position.stream_id == RANGE_LOG:
            problem = f"The range log at {self.ranges.uri} is not whole"
        else:
            problem = f"Spark's checkpoint at {self._log.uri} is gone or is not the model's"
            with suppress(DamagedLog):
                if self._log.query_id() == position.stream_id:
                    listed = listed_files(self._log, self._folder, -1, position.end)
                    names = listed.keys() - set(position.deferred)
                    files = tuple(InputFile(name=name, size=None, modified_ms=listed[name]) for name in sorted(names))
                    return position.model_copy(update={"files": files})
        raise ConfigError(
            f"{problem}, and nothing else says which files have been trained. Restore it, or else {ADOPT}"
        )

    def _discard_checkpoint(self, reason: str) -> None:
        log.warning(
            "Spark's checkpoint at %s is made anew, and the job goes on from its range log: %s", self._log.uri, reason
        )
        self._log.delete()


def forget_cleaned(ranges: RangeLog, sources: Mapping[str | None, FileSource]) -> None:
    """Drops the files that have gone from the range log that these share. The events' directory has no name."""
    for each in sources.values():
        each.require_reachable()
    present = {name: each._folder.walk() for name, each in sources.items()}
    known: dict[str | None, FilesBefore] = {
        name: partial(each._files_before, present[name]) for name, each in sources.items()
    }
    done = min(each._cleaner.until for each in sources.values() if each._cleaner)
    until = ranges.summarise(done, known.get(None, lambda _: ()), {name: each for name, each in known.items() if name})
    for name, each in sources.items():
        each._forget(present[name], until)
