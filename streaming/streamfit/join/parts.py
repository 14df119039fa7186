"""Rows in the order of their times, with an index on each key, and the merging that keeps such parts few."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from streamfit.join.files import PartFiles
from streamfit.store.waiting import WaitingPart

TIME = "time"
KEY, SORTED, ORDER = "key:", "sorted:", "order:"
"""Each is followed by the name of a source of labels. The last two are the keys in their own order, and their rows."""
MERGED_BYTES = 24 << 20
"""Parts are merged until they are about this large. A look-up costs the same in each, and a merge holds one whole."""
_SMALLEST_BYTES = 4096
_MERGED_AT_ONCE = 8
_MOSTLY = 0.75


class Part:
    """Its rows never change. Each stage takes them from the start, so a cursor says how far it has come."""

    def __init__(self, files: PartFiles, content: WaitingPart | pa.RecordBatch, cursors: Mapping[str, int]) -> None:
        self._files, self._content, self.cursors = files, content, dict(cursors)
        if isinstance(content, WaitingPart):
            self.count, self.first, self.last, self.size = content.rows, content.first_ms, content.last_ms, content.size
        else:
            times = numbers(content, TIME)
            self.count, self.first, self.last, self.size = len(times), int(times[0]), int(times[-1]), content.nbytes

    @classmethod
    def opened(cls, files: PartFiles, stored: Iterable[WaitingPart]) -> list[Part]:
        return [cls(files, each, each.cursors) for each in stored]

    @classmethod
    def of(cls, files: PartFiles, rows: pa.RecordBatch, stages: Iterable[str]) -> Part:
        """Sorts rows that have a `TIME`. Those with the same one keep their order."""
        times = numbers(rows, TIME)
        ordered = rows if (times[1:] >= times[:-1]).all() else rows.take(np.argsort(times, kind="stable"))
        return cls(files, _indexed(ordered), dict.fromkeys(stages, 0))

    @property
    def layout(self) -> str:
        if isinstance(self._content, WaitingPart):
            return self._content.layout
        columns = [(each.name, str(each.type)) for each in self._content.schema]
        return hashlib.sha256(repr(columns).encode()).hexdigest()[:12]

    @property
    def done(self) -> int:
        """The rows that have passed every stage."""
        return min(self.cursors.values(), default=self.count)

    def rows(self) -> pa.RecordBatch:
        """The caller should not keep them, as their pages count as the driver's memory for so long."""
        return self._files.read(self._content) if isinstance(self._content, WaitingPart) else self._content

    def cursor(self, stage: str) -> int:
        return self.cursors.get(stage, self.count)

    def count_before(self, time: float) -> int:
        if not self.first < time <= self.last:
            return 0 if time <= self.first else self.count
        return int(np.searchsorted(numbers(self.rows(), TIME), math.ceil(time)))

    def due(self, stage: str, before: float) -> range:
        """The rows before that time which have not passed the stage."""
        cursor = self.cursor(stage)
        return range(cursor, cursor if cursor == self.count else max(self.count_before(before), cursor))

    def time_at(self, row: int) -> int:
        return self.first if row == 0 else self.rows()[TIME][row].as_py()

    def add_columns(self, columns: Mapping[str, pa.Array]) -> None:
        """For a part that has not been stored."""
        rows = self.rows()
        for name, values in columns.items():
            rows = rows.append_column(name, values)
        self._content, self.size = rows, rows.nbytes

    def stored(self, batch: int) -> WaitingPart:
        """Writes it if it is new, which frees its memory."""
        if not isinstance(self._content, WaitingPart):
            file, self.size, digest = self._files.write(self._content, batch)
            self._content = WaitingPart(
                file=file,
                size=self.size,
                sha256=digest,
                layout=self.layout,
                rows=self.count,
                first_ms=self.first,
                last_ms=self.last,
            )
        return self._content.model_copy(update={"cursors": dict(self.cursors)})

    def without_first(self, count: int) -> list[Part]:
        """Drops those rows if they are most of it. Otherwise writing the rest anew would not pay."""
        if count < _MOSTLY * self.count:
            return [self]
        cursors = {stage: cursor - count for stage, cursor in self.cursors.items()}
        return [Part(self._files, _indexed(self.rows().slice(count)), cursors)] if count < self.count else []

    def with_keys_apart(self) -> list[Part]:
        """Leaves only the times and the keys of the rows that have passed every stage, if they are most of it."""
        if not self.cursors or (rest := self.without_first(self.done)) == [self]:
            return [self]
        rows = self.rows()
        keys = rows.select([name for name in rows.schema.names if name.startswith((TIME, KEY, SORTED, ORDER))])
        return [Part(self._files, _indexed(keys.slice(0, self.done)) if rest else keys, {}), *rest]

    def merged_with(self, others: Sequence[Part]) -> Part | None:
        """None if some stage has taken a later row of one than it has left of another."""
        parts = [self, *others]
        rows = pa.concat_batches([_unindexed(each.rows()) for each in parts])
        stages = dict.fromkeys(stage for each in parts for stage in each.cursors)
        left = {
            stage: np.concatenate([np.arange(each.count) >= each.cursor(stage) for each in parts]) for stage in stages
        }
        times = numbers(rows, TIME)
        if not all((each[1:] >= each[:-1]).all() for each in (times, *left.values())):
            order = np.lexsort([*left.values(), times])
            rows, left = rows.take(order), {stage: each[order] for stage, each in left.items()}
        if any((each[1:] < each[:-1]).any() for each in left.values()):
            return None
        return Part(self._files, _indexed(rows), {stage: int(np.count_nonzero(~each)) for stage, each in left.items()})


def merged(parts: Sequence[Part]) -> list[Part]:
    """Merges parts of a like size, so that a row is written a few times and there are a few of each size."""
    tiers: dict[tuple[str, int], list[Part]] = {}
    for part in (each for each in parts if each.size < MERGED_BYTES * 2 / 3):
        size = int(math.log(max(part.size / _SMALLEST_BYTES, 1), _MERGED_AT_ONCE))
        (tier := tiers.setdefault((part.layout, size), [])).append(part)
        if len(tier) >= _MERGED_AT_ONCE or sum(each.size for each in tier) >= MERGED_BYTES:
            if whole := tier[0].merged_with(tier[1:]):
                return merged([whole if each is tier[0] else each for each in parts if each not in tier[1:]])
            del tier[0]
    return list(parts)


def numbers(rows: pa.RecordBatch, name: str) -> np.ndarray:
    return rows.column(name).to_numpy()


def _unindexed(rows: pa.RecordBatch) -> pa.RecordBatch:
    return rows.select([name for name in rows.schema.names if not name.startswith((SORTED, ORDER))])


def _indexed(rows: pa.RecordBatch) -> pa.RecordBatch:
    rows = _unindexed(rows)
    for name in [name.removeprefix(KEY) for name in rows.schema.names if name.startswith(KEY)]:
        order = np.argsort(keys := numbers(rows, KEY + name)).astype(np.int32)
        rows = rows.add_column(0, SORTED + name, pa.array(keys[order])).add_column(0, ORDER + name, pa.array(order))
    return rows
