"""Decodes Kafka's values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from streamfit.ingest.bypass import diverting
from streamfit.ingest.decoding import DecodeRequest, SplitDecoder
from streamfit.ingest.routing import BatchRouting, sender_of
from streamfit.protocol.splits import ORIGIN, Key, Place
from streamfit_connectors.records.arrays import batch_of, pick
from streamfit_connectors.records.conform import conform
from streamfit_connectors.records.contract import Column, Decoded, Format

SPLIT_OFFSETS = 5000
"""A split's share of a partition's offsets. It is trained while the next is read."""
MESSAGE_COLUMNS = {"key": "binary", "topic": "string", "timestamp": "timestamp"}
"""What a transform may know of a message beside its value, with Spark's types."""
OF_THE_MESSAGE = {"key": "(message key)", "timestamp": "(message timestamp)"}
"""The columns under which a join asks for two of those."""


def place_of(topic: str, partition: int) -> str:
    """Sorts by topic and then by number. No topic's name has a space."""
    return f"{topic} {partition:06}"


def send_messages(
    decoder: Format, routing: BatchRouting, starts: Mapping[Place, int], batches: Iterable[pa.RecordBatch]
) -> None:
    with routing.sender() as sender:
        for place, own in _by_partition(batches):
            sent = 0
            parts = ((key, each[part]) for each in own for key, part in cut(starts, place, each["offset"].to_numpy()))
            for key, pieces in itertools.groupby(parts, itemgetter(0)):
                # Rows go round the nodes as if the partition were one split.
                split = sender.open(key, (place,), sent)
                for _, batch in pieces:
                    split.cover(batch.column("offset").to_numpy())
                    (run,) = _read(decoder, batch, routing.columns)
                    split.account(run, place)
                    split.extend_tail(run.positions, _rejected(batch, run.positions))
                    if run.rows.num_rows:
                        sender.send(split, run.rows)
                sender.report(split)
                sent += split.rows


@diverting
def for_transform(
    decoder: Format, request: DecodeRequest, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    with sender_of(request.routing) as sender:
        for place, own in _by_partition(batches):
            decoding = SplitDecoder(request, sender, place)
            for batch in own:
                decoding.split.cover(offsets := batch.column("offset").to_numpy())
                for rows in decoding.rows(partial(_read, decoder, batch)):
                    indexes = np.searchsorted(offsets, rows.column(ORIGIN).field("position").to_numpy())
                    of_message = batch.select(list(MESSAGE_COLUMNS)).take(indexes)
                    yield pa.record_batch(rows.columns + of_message.columns, [*rows.schema.names, *MESSAGE_COLUMNS])
                # The transform's rows come later.
                decoding.split.extend_tail(offsets[:0], _rejected(batch, decoding.accepted))
            decoding.finish()


def infer(decoder: Format, batches: Iterable[pa.RecordBatch]) -> list[Column]:
    return next(filter(None, (decoder.infer_values(batch.column("value")) for batch in batches)), [])


def _by_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, Iterator[pa.RecordBatch]]]:
    """A task has the records of one Kafka partition, or none."""

    def place(batch: pa.RecordBatch) -> str:
        first, last = (place_of(batch["topic"][row].as_py(), batch["partition"][row].as_py()) for row in (0, -1))
        if first != last:
            raise RuntimeError("Spark gave one task the records of several Kafka partitions.")
        return first

    return itertools.groupby((batch for batch in batches if batch.num_rows), place)


def cut(starts: Mapping[Place, int], place: Place, offsets: np.ndarray) -> Iterator[tuple[Key, slice]]:
    """A `Cut`. Each partition's splits are numbered from its offset in `starts`, or else from 0."""
    numbers = (offsets - starts.get(place, 0)) // SPLIT_OFFSETS
    for first, past in itertools.pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]):
        yield (place, int(numbers[first])), slice(first, past)


def _rejected(batch: pa.RecordBatch, accepted: np.ndarray) -> np.ndarray:
    """The other messages' offsets, but for tombstones. A run's rejects do not tell, as it folds them together."""
    offsets = batch.column("offset").filter(batch.column("value").is_valid()).to_numpy()
    return offsets[~np.isin(offsets, accepted)]


def _read(decoder: Format, batch: pa.RecordBatch, columns: Sequence[Column]) -> list[Decoded]:
    """The batch's values as one run, whose positions are offsets."""
    offsets = batch.column("offset").to_numpy()
    is_all_in_value = not any(each.name in OF_THE_MESSAGE.values() for each in columns)
    run = decoder.read_values(batch.column("value"), columns) if is_all_in_value else _with_own(decoder, batch, columns)
    rejects = [
        each if each.position is None else replace(each, position=int(offsets[each.position])) for each in run.rejects
    ]
    return [replace(run, positions=offsets[run.positions], rejects=rejects)]


def _with_own(decoder: Format, batch: pa.RecordBatch, columns: Sequence[Column]) -> Decoded:
    """For columns of which some are the message's own. If all are, its value may hold anything."""
    own = [each for each in columns if each.name in OF_THE_MESSAGE.values()]
    values = batch.column("value")
    run = Decoded(batch_of([], [], len(batch)), np.arange(len(batch)), [], len(batch))
    if rest := [each for each in columns if each not in own]:
        run = decoder.read_values(values, rest)
    fields = batch.select(list(OF_THE_MESSAGE)).rename_columns(list(OF_THE_MESSAGE.values())).take(run.positions)
    checked = conform(fields, own, positions=run.positions)
    kept = np.flatnonzero(np.isin(run.positions, checked.positions))
    arrays = dict(
        zip([*rest, *own], [*(pick(each, kept) for each in run.rows.columns), *checked.rows.columns], strict=True)
    )
    rows = pa.record_batch([arrays[each] for each in columns], [each.name for each in columns])
    return replace(run, rows=rows, positions=checked.positions, rejects=[*run.rejects, *checked.rejects])
