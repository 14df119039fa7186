"""A directory of dropped files as a source. Spark only lists it, and our tasks read the files."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

from streamfit.config.sources import DirectorySource
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import RANGE_LOG, InputFile, Position
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.contract import ADOPT
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch, input_file, look_up
from streamfit.sources.files.directory import is_finished, listed_files, listing_stream, oldest_files
from streamfit.sources.files.lag import DirectoryLagProbe
from streamfit.sources.files.tables import RECHECK_SECONDS, TableGuard, commit_states, find_tables
from streamfit.sources.query import query_log
from streamfit.sources.replayable import ReplayableSource
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.spark.logs import DamagedLog, QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger("streamfit")
_BACKLOG_FILES, _BACKLOG_BYTES = 100, 16 << 20
"""Unless the job sets a limit, a batch from a backlog of more files takes as many as fit in these bytes."""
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
    ) -> None:
        super().__init__(spark, decoding, store, generation, trigger)
        if folder.local_path(""):  # a Spark job would look at the files that a trigger has listed
            self._spark.conf.set("spark.sql.sources.parallelPartitionDiscovery.threshold", str(2**31 - 1))
        self.name = folder.uri
        self._folder = folder
        self._max_files = settings.max_files_per_batch
        self._batches_grow = "max_files_per_batch" not in settings.model_fields_set
        self._log = query_log(store.root, generation)
        self._logged: dict[str, tuple[int, int]] = {}
        """Each file of the range log, with its batch and its date."""
        self._read_to = -1
        """The offset up to which Spark's listings have been taken in."""
        self._unsubmitted: dict[str, int] = {}
        self._next_recheck = 0.0
        self._guard = TableGuard(find_tables(spark, folder), folder, lambda _: self._logged)
        committed = commit_states(spark, folder, may_follow_sink=True)
        self.lag_probe = DirectoryLagProbe(folder, is_finished, self._trained_by, committed)

    def validate(self, head: Manifest) -> None:
        super().validate(head)
        if head.position.batch is not None and not self.ranges.reaches(head.position.batch):
            self._files_before_range_log(head.position)

    def sample(self, head: Manifest) -> Batch | None:
        names = oldest_files(self._folder, self._guard)[: self._max_files]
        return FileBatch(Position(), self._decoding, head, self._spark, self._folder, names) if names else None

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        position = head.position
        ranges = self.ranges.open(token, position, self.name, 0)
        if not ranges and position.batch is None:
            self._log.delete()  # it may have listed another directory
        elif not ranges or ranges[-1].next_batch < position.next_batch:
            ranges = [self._files_before_range_log(position)]
            self.ranges.append(ranges[0], first=0)
        for each in ranges:
            self._note(each)
        return self._backlog(head, ranges)

    def plan(self, position: Position, head: Manifest) -> Batch:
        names = [file.name for file in position.files]
        batch = FileBatch(position, self._decoding, head, self._spark, self._folder, names)
        for was, now in zip(position.files, batch.position.files, strict=True):
            if now.size not in (was.size, None):
                log.warning("%s/%s has changed since it was listed, and is read as it is now.", self.name, now.name)
        return batch

    def poll(self) -> bool:
        try:
            has_ended = super().poll()
        except Exception:
            assert self._query is not None
            if self._query.failed_at_once:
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
        return has_ended

    def _open_stream(self) -> tuple[DataFrame, QueryLog]:
        try:
            self._read_to = self._log.listed_through()
            listed = listed_files(self._log, self._folder, -1, self._read_to)
        except DamagedLog as error:
            self._discard_checkpoint(str(error))
            self._read_to, listed = -1, {}
        self._unsubmitted = self._new(listed)  # Spark's checkpoint is ahead of the range log
        # Or it is far behind, and would take many triggers for files that are only to be passed over.
        unlisted = self._logged.keys() - listed.keys()
        limit = self._max_files * -(-_FILES_OF_A_TRIGGER // self._max_files)
        is_far_behind = len(unlisted) > limit and len(unlisted & self._folder.walk().keys()) > limit
        return listing_stream(self._spark, self._folder, None if is_far_behind else limit), self._log

    def _discover(self, log: QueryLog, number: int, frame: DataFrame) -> None:
        end = log.file_offset(number)
        # Spark's offsets start again if its checkpoint was deleted after `_open_stream` had looked at it.
        self._submit_new(listed_files(log, self._folder, min(self._read_to, max(end - 1, -1)), end))
        self._read_to = end

    def _submit_new(self, listed: dict[str, int]) -> None:
        earlier, self._unsubmitted = self._unsubmitted, {}
        for group in (earlier, listed):
            waiting = [name for name, _ in sorted(self._new(group).items(), key=lambda file: file[::-1])]
            while waiting:
                count = self._batch_length(waiting)
                self._submit_files(waiting[:count])
                del waiting[:count]

    def _batch_length(self, waiting: Sequence[str]) -> int:
        """Returns how many of the waiting files the next batch takes."""
        if not self._batches_grow or len(waiting) <= _BACKLOG_FILES:
            return self._max_files
        sizes = (info.size if (info := look_up(self._folder, name)) else 0 for name in waiting)
        return max(sum(1 for _ in takewhile(lambda size: size <= _BACKLOG_BYTES, accumulate(sizes))), self._max_files)

    def _new(self, listed: dict[str, int]) -> dict[str, int]:
        """No glob keeps Spark out of a folder such as `_metadata`. A name outside the folder is reported as lost."""
        deferred = set(self._last.deferred)
        wanted = (name for name in listed if is_finished(name) or name.startswith("/"))
        return {name: listed[name] for name in wanted if name not in self._logged and name not in deferred}

    def _submit_files(self, listed: Sequence[str]) -> None:
        names, deferred = self._guard.admit(listed, self._last)
        if names or deferred != self._last.deferred:
            files = tuple(input_file(name, look_up(self._folder, name)) for name in names)
            self._note(position := self._next_range(files=files, deferred=deferred))
            self._submit_range(position)

    def _note(self, position: Position) -> None:
        self._logged.update((file.name, (position.next_batch, file.modified_ms)) for file in position.files)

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
