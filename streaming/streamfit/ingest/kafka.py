"""Decodes Kafka's values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from streamfit.ingest.decoding import DecodeRequest, SplitDecoder
from streamfit.ingest.frames import ORIGIN
from streamfit.ingest.routing import BatchRouting, sender_of
from streamfit_connectors.records.contract import Column, Decoded, Format

SPLIT_OFFSETS = 5000
"""A split's share of a partition's offsets. It is trained while the next is read."""
MESSAGE_COLUMNS = {"key": "binary", "topic": "string", "timestamp": "timestamp"}
"""What a transform may know of a message beside its value, with Spark's types."""


def place_of(topic: str, partition: int) -> str:
    """Sorts by topic and then by number. No topic's name has a space."""
    return f"{topic} {partition:06}"


def send_messages(
    decoder: Format, routing: BatchRouting, starts: Mapping[str, int], batches: Iterable[pa.RecordBatch]
) -> None:
    """Each partition's splits are numbered from its offset in `starts`, or else from 0."""
    with routing.sender() as sender:
        for place, own in _by_partition(batches):
            sent = 0
            for number, pieces in itertools.groupby(_cut(own, starts.get(place, 0)), itemgetter(0)):
                # Rows go round the nodes as if the partition were one split.
                split = sender.open((place, number), (place,), sent)
                for _, batch in pieces:
                    split.cover(batch.column("offset").to_numpy())
                    (run,) = _read(decoder, batch, routing.columns)
                    split.account(run, place)
                    split.extend_tail(run.positions, _rejected(batch, run.positions))
                    if run.rows.num_rows:
                        sender.send(split, run.rows)
                sender.report(split)
                sent += split.rows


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


def _cut(batches: Iterable[pa.RecordBatch], start: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """One partition's records in pieces that each lie in one split, with its number."""
    for batch in batches:
        numbers = (batch.column("offset").to_numpy() - start) // SPLIT_OFFSETS
        for first, past in itertools.pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(numbers)]):
            yield int(numbers[first]), batch.slice(first, past - first)


def _rejected(batch: pa.RecordBatch, accepted: np.ndarray) -> np.ndarray:
    """The other messages' offsets, but for tombstones. A run's rejects do not tell, as it folds them together."""
    offsets = batch.column("offset").filter(batch.column("value").is_valid()).to_numpy()
    return offsets[~np.isin(offsets, accepted)]


def _read(decoder: Format, batch: pa.RecordBatch, columns: Sequence[Column]) -> list[Decoded]:
    """The batch's values as one run, whose positions are offsets."""
    offsets = batch.column("offset").to_numpy()
    run = decoder.read_values(batch.column("value"), columns)
    rejects = [
        each if each.position is None else replace(each, position=int(offsets[each.position])) for each in run.rejects
    ]
    return [replace(run, positions=offsets[run.positions], rejects=rejects)]
