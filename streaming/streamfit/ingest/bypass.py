"""Carries the columns that a transform only passes on from a task's decoder to its sender, past the JVM.

The two are Python processes on one host. The decoder appends each run of rows to a file before Spark sees it, and the
sender picks from there the rows that the transform has kept.
"""

from __future__ import annotations

import json
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.cluster.scratch import local_disk
from streamfit.protocol.disks import EXECUTOR_SCRATCH
from streamfit.protocol.splits import ORIGIN, Place

PROPERTY = "streamfit.bypass"
"""The local property of a Spark job that holds its `Bypass`."""
_PREFIX = "streamfit-bypass-"
_STALE_SECONDS = 24 * 3600
Decode = Callable[..., Iterator[pa.RecordBatch]]
Rejoin = Callable[[Place, np.ndarray, pa.RecordBatch], pa.RecordBatch]
"""Completes a split's rows, given their positions."""


@dataclass(frozen=True)
class Bypass:
    """What one Spark job keeps out of the JVM."""

    unread: Sequence[str]
    """The decoded columns that the transform does not compute with. Spark gets nulls in their place."""
    passed: Mapping[str, str]
    """The result's columns that are among those, each with its decoded name."""
    names: Sequence[str]
    """All of the result's columns."""
    job: str = field(default_factory=lambda: uuid.uuid4().hex)

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    def divert(self, runs: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The decoder's end. Each run is of one split."""
        path, unread, kept = self._path(), set(self.unread), [*dict.fromkeys(self.passed.values()), ORIGIN]
        _remove_stale(path.parent)
        with ExitStack() as stack:
            file = None
            for rows in runs:
                if self.passed:
                    with EXECUTOR_SCRATCH.writing(path.parent):
                        file = file or stack.enter_context(pa.OSFile(str(path), "wb"))
                        with pa.ipc.new_stream(file, (aside := rows.select(kept)).schema) as stream:
                            stream.write_batch(aside)
                columns = zip(rows.schema.names, rows.columns, strict=True)
                yield pa.record_batch(
                    {name: pa.nulls(len(each), each.type) if name in unread else each for name, each in columns}
                )

    @contextmanager
    def rejoining(self) -> Iterator[Rejoin]:
        """The sender's end. Rows must come in the order in which they were decoded."""
        aside = _Aside(self._path())

        def rejoin(place: Place, positions: np.ndarray, computed: pa.RecordBatch) -> pa.RecordBatch:
            if not self.passed:
                return computed
            decoded = aside.take(place, positions)
            names = (name for name in self.names if name != ORIGIN)
            return pa.record_batch(
                {name: decoded[self.passed[name]] if name in self.passed else computed[name] for name in names}
            )

        try:
            yield rejoin
        finally:
            aside.close()

    def _path(self) -> Path:
        return Path(local_disk() or tempfile.gettempdir(), f"{_PREFIX}{self.job}-{_task().taskAttemptId()}")


def diverting(decode: Decode) -> Decode:
    """Makes a decoder for `mapInArrow` follow its job's `Bypass`, if there is one."""

    @wraps(decode)
    def run(*arguments: Any) -> Iterator[pa.RecordBatch]:
        text = (task := _task()) and task.getLocalProperty(PROPERTY)
        return Bypass(**json.loads(text)).divert(decode(*arguments)) if text else decode(*arguments)

    return run


class _Aside:
    """Reads the decoder's file, as far as it is needed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: pa.NativeFile | None = None
        self._place: Place | None = None
        self._positions = np.empty(0, np.int64)

    def take(self, place: Place, positions: np.ndarray) -> pa.RecordBatch:
        pieces = []
        while len(positions):
            while self._place != place or self._positions[-1] < positions[0]:
                self._read_run()
            wanted, positions = np.split(positions, [np.searchsorted(positions, self._positions[-1], "right")])
            rows = np.searchsorted(self._positions, wanted)
            if not np.array_equal(self._positions[rows], wanted):
                raise RuntimeError("Spark has changed the order of rows in a transform that works row by row.")
            is_stretch = (np.diff(rows) == 1).all()
            pieces.append(self._run.slice(rows[0], len(rows)) if is_stretch else self._run.take(rows))
        return pa.Table.from_batches(pieces).combine_chunks().to_batches()[0]

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._path.unlink(missing_ok=True)

    def _read_run(self) -> None:
        if not self._file:
            self._file = pa.OSFile(str(self._path))
            self._path.unlink()  # so that nothing is left if the task is killed
        (self._run,) = pa.ipc.open_stream(self._file)
        origins = self._run[ORIGIN]
        self._place, self._positions = origins.field("place")[0].as_py(), origins.field("position").to_numpy()


def _remove_stale(folder: Path) -> None:
    """A task that is killed before its sender has had a row leaves its file."""
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # its task has just removed it, or it is another user's
            if path.stat().st_mtime < time.time() - _STALE_SECONDS:
                path.unlink()


def _task() -> Any:
    from pyspark import TaskContext

    return TaskContext.get()
