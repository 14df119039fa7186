"""Decodes the splits of dropped files."""

from __future__ import annotations

import io
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from streamfit.tasks.dealing import Dealer, Seal, Table, dealer_of
from streamfit.tasks.frames import DECODED, with_origin
from streamfit.tasks.scratch import local_disk
from streamfit_connectors.records.contract import Cause, Column, Decoded, Format, Reject
from streamfit_connectors.spark.logs import plain_uri

_BLOCK_BYTES = 8 << 20
_UTF8_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class FileSplit:
    number: int
    name: str
    size: int
    span: tuple[int, int]
    local_path: str | None


OpenSplits = Iterator[tuple[FileSplit, BinaryIO | OSError]]
Opener = Callable[[Iterator[Any]], OpenSplits]
Plan = Mapping[str, Sequence[FileSplit]]


def open_tasks(tasks: Iterable[Sequence[FileSplit]]) -> OpenSplits:
    """Local files, which Python opens itself."""
    for split in itertools.chain.from_iterable(tasks):
        try:
            file = Path(str(split.local_path)).open("rb")  # noqa: SIM115
        except PermissionError as error:
            yield split, error
        except FileNotFoundError:
            # The driver looks again before it retries, and reports the file as lost if it is gone there too.
            raise FileNotFoundError(
                f"This executor cannot see {split.name}. A local directory must be mounted on every host."
            ) from None
        else:
            with file:
                yield split, file


def open_numbered_tasks(tasks: Sequence[Sequence[FileSplit]], batches: Iterable[pa.RecordBatch]) -> OpenSplits:
    return open_tasks(tasks[number] for batch in batches for number in batch.column(0).to_pylist())


def open_whole(plan: Plan, batches: Iterable[pa.RecordBatch]) -> OpenSplits:
    """From Spark's binaryFile reader: a row of path and content for each file."""
    for batch in batches:
        for path, content in zip(*batch.columns, strict=True):
            file = io.BytesIO(content.as_py())
            for split in _splits_of(plan, path.as_py()):
                yield split, file


def open_spooled(plan: Plan, batches: Iterable[pa.RecordBatch]) -> OpenSplits:
    """From Spark's text reader, which is the one way to stream a large Hadoop file to Python unchanged."""
    splits: Sequence[FileSplit] = ()
    with tempfile.TemporaryFile(dir=local_disk()) as file:
        for batch in (batch for batch in batches if batch.num_rows):
            lines, paths = batch.columns
            splits = splits or _splits_of(plan, paths[0].as_py())
            whole = pa.ListArray.from_arrays([0, len(lines)], lines)
            file.write(pc.binary_join(whole, pa.scalar(b"\n", lines.type))[0].as_buffer())
            file.write(b"\n")
        if splits:
            _restore_ends(file, splits[0])
        for split in splits:
            yield split, cast(BinaryIO, file)


def _splits_of(plan: Plan, path: str) -> Sequence[FileSplit]:
    return plan.get(path) or plan[plain_uri(path)]


def _restore_ends(file: IO[bytes], split: FileSplit) -> None:
    """The reader drops a byte-order mark and does not say if the last line ended. The size tells both."""
    missing = split.size - file.tell()
    if missing not in (-1, 0, len(_UTF8_BOM) - 1, len(_UTF8_BOM)):
        raise OSError(f"{split.name} changed while it was read.")
    if missing > 0:
        _prepend(file, _UTF8_BOM)
    file.truncate(split.size)
    file.flush()


def _prepend(file: IO[bytes], start: bytes) -> None:
    size = file.tell()
    for offset in reversed(range(0, size, _BLOCK_BYTES)):
        file.seek(offset)
        block = file.read(min(_BLOCK_BYTES, size - offset))
        file.seek(offset + len(start))
        file.write(block)
    file.seek(0)
    file.write(start)


def deal_files(opener: Opener, decoder: Format, table: Table, items: Iterator[Any]) -> None:
    with table.dealer() as dealer:
        for seal, run in _decode(opener(items), decoder, table.columns, dealer, ()):
            dealer.deal(seal, run.rows)


def for_transform(
    opener: Opener, decoder: Format, columns: Sequence[Column], table: Table | None, items: Iterator[Any]
) -> Iterator[pa.RecordBatch]:
    with dealer_of(table) as dealer:
        for seal, run in _decode(opener(items), decoder, columns, dealer, (DECODED,)):
            yield with_origin(run, pa.scalar(seal.key[0], pa.int64()), run.positions)


def _decode(
    opened: OpenSplits, decoder: Format, columns: Sequence[Column], dealer: Dealer, tag: tuple[Any, ...]
) -> Iterator[tuple[Seal, Decoded]]:
    """Yields each run of good rows, and seals each split once the caller has dealt with all of its runs."""
    for split, file in opened:
        seal = dealer.open((split.number, *tag))
        if not isinstance(file, OSError):
            for run in decoder.read_file(file, split.name, columns, split.span):
                seal.account(run, split.number)
                if run.rows.num_rows:
                    yield seal, run
        elif split.span[0] == 0:
            seal.reject(Reject(None, Cause.UNREADABLE_FILE, file.strerror or str(file)), split.number)
        dealer.seal(seal)


def pack(splits: Sequence[FileSplit], task_bytes: int) -> list[list[FileSplit]]:
    """Neighbours share a task, so that tasks finish in about the order of training."""
    ends = itertools.accumulate(split.span[1] - split.span[0] for split in splits)
    tasks = itertools.groupby(zip(ends, splits, strict=True), key=lambda pair: (pair[0] - 1) // task_bytes)
    return [[split for _, split in task] for _, task in tasks]
