"""Holds a micro-batch's rows on a node until its commit, in memory up to a budget and then on disk."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import IO, TypeAlias

import pyarrow as pa

from streamfit.cluster.transport import MESSAGE_BYTES, Handlers
from streamfit.protocol.disks import SPILL
from streamfit.protocol.errors import SourceError, StorageError
from streamfit.protocol.splits import Key, SplitReport
from streamfit.protocol.training import AwaitSplits, CloseAttempt, NewSplits, PutRows, ReadRows, ReportSplits
from streamfit_connectors.records.arrays import arrow_schema

Piece: TypeAlias = pa.RecordBatch | tuple[int, int]
"""Rows, or their offset and length in the spill file."""


class RowBuffer:
    """The rows of one attempt at a micro-batch. Whatever comes for another is from a job that was given up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._spill: IO[bytes] | None = None
        self.open(attempt_id=None, memory=0)

    def handlers(self) -> Handlers:
        return {
            PutRows: self.put_rows,
            ReadRows: self.read_rows,
            ReportSplits: self.report,
            AwaitSplits: self.await_splits,
            CloseAttempt: self.close,
        }

    def open(self, attempt_id: str | None, memory: int) -> None:
        with self._changed:
            if self._spill:
                with suppress(OSError):  # on a full disk it fails to flush, and closes all the same
                    self._spill.close()
            self._attempt_id = attempt_id
            self._free_memory = memory
            self._spill = None
            self._spill_failure: str | None = None
            self._pieces: dict[tuple[Key, int], list[Piece]] = defaultdict(list)
            self._splits: dict[Key, SplitReport] = {}
            self._arrivals = 0
            self._closed = self._is_cut_short = False
            self._changed.notify_all()

    def holds(self, attempt_id: str) -> bool:
        return attempt_id == self._attempt_id

    def put_rows(self, request: PutRows, batches: list[pa.RecordBatch]) -> None:
        """A failure to spill is raised by `rows`, from where it reaches the driver without a Spark task's traceback."""
        if request.lengths:
            (joined,) = batches
            batches = [joined[first:past] for first, past in pairwise(accumulate(request.lengths, initial=0))]
        with self._changed:
            self._require(request.attempt_id)
            self._arrivals += 1
            try:
                for key, batch in () if self._spill_failure else zip(request.keys, batches, strict=True):
                    self._pieces[key, request.task_attempt].append(self._keep(batch))
            except OSError as error:
                self._spill_failure = SPILL.explain(self._folder.parent, error)

    def report(self, request: ReportSplits) -> None:
        with self._changed:
            self._require(request.attempt_id)
            for split in request.splits:
                first = self._splits.setdefault(split.key, split)
                # To a task whose input fails, that looks like its end.
                self._is_cut_short |= split.consumed > first.consumed
            self._arrivals += 1
            self._changed.notify_all()

    def close(self, request: CloseAttempt) -> None:
        with self._changed:
            self._closed = self._closed or request.attempt_id == self._attempt_id
            self._changed.notify_all()

    def await_splits(self, request: AwaitSplits) -> NewSplits:
        def has_news() -> bool:
            is_over = self._closed or self._is_cut_short or request.attempt_id != self._attempt_id
            return len(self._splits) > request.known or is_over

        with self._changed:
            self._changed.wait_for(has_news, request.wait)
            self._require(request.attempt_id)
            if self._is_cut_short:
                raise SourceError("A Spark task failed in the middle of a split, after it had passed some rows on.")
            return NewSplits(list(self._splits.values())[request.known :], self._closed, self._arrivals)

    def rows(self, key: Key, task_attempt: int) -> Iterator[pa.RecordBatch]:
        if self._spill_failure:
            raise StorageError(self._spill_failure)
        for piece in self._pieces.get((key, task_attempt), ()):
            if isinstance(piece, tuple):
                assert self._spill is not None
                piece = pa.ipc.open_stream(os.pread(self._spill.fileno(), piece[1], piece[0])).read_next_batch()
            yield piece

    def read_rows(self, request: ReadRows) -> Iterator[memoryview]:
        self._require(request.attempt_id)
        schema, skipped, rows, size = arrow_schema(request.columns), request.skipped, 0, 0
        for batch in (each for split in request.splits for each in self.rows(split.key, split.task_attempt)):
            if rows >= request.most_rows or size >= request.most_bytes:
                break
            if skipped < len(batch):
                part = batch.slice(skipped, request.most_rows - rows)
                arrays = [values.cast(each.type) for values, each in zip(part.columns, schema, strict=True)]
                part = pa.RecordBatch.from_arrays(arrays, schema=schema)
                rows, size, step = (
                    rows + len(part),
                    size + part.nbytes,
                    len(part) * MESSAGE_BYTES // (part.nbytes + 1) + 1,
                )
                yield from (memoryview(part.slice(start, step).serialize()) for start in range(0, len(part), step))
            skipped = max(skipped - len(batch), 0)

    def sample(self) -> list[pa.RecordBatch]:
        """Some of the rows, if there are any."""
        with self._changed:
            return list(islice((each for key in self._pieces for each in self.rows(*key) if each.num_rows), 1))

    def _keep(self, batch: pa.RecordBatch) -> Piece:
        if (size := batch.nbytes) <= self._free_memory:
            self._free_memory -= size
            return batch
        self._spill = self._spill or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        start = self._spill.tell()
        with pa.ipc.new_stream(self._spill, batch.schema) as writer:
            writer.write_batch(batch)
        self._spill.flush()
        return start, self._spill.tell() - start

    def _require(self, attempt_id: str) -> None:
        if attempt_id != self._attempt_id:
            raise KeyError("this attempt at the micro-batch is over")
