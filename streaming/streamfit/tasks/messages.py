"""Decodes Kafka's values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.tasks.dealing import Dealer, Seal, Table, dealer_of
from streamfit.tasks.frames import DECODED, with_origin
from streamfit_connectors.records.contract import Column, Decoded, Format


def place_of(topic: str, partition: int) -> str:
    """Sorts by topic and then by number. No topic's name has a space."""
    return f"{topic} {partition:06}"


def deal_messages(decoder: Format, table: Table, batches: Iterable[pa.RecordBatch]) -> None:
    with table.dealer() as dealer:
        for seal, run, _ in _decode(batches, decoder, table.columns, dealer):
            dealer.deal(seal, run.rows)


def for_transform(
    decoder: Format, columns: Sequence[Column], table: Table | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    with dealer_of(table) as dealer:
        for seal, run, offsets in _decode(batches, decoder, columns, dealer, (DECODED,)):
            yield with_origin(run, pa.scalar(seal.key[0]), offsets)


def infer(decoder: Format, batches: Iterable[pa.RecordBatch]) -> list[Column]:
    return next(filter(None, (decoder.infer_values(batch.column("value")) for batch in batches)), [])


def _decode(
    batches: Iterable[pa.RecordBatch],
    decoder: Format,
    columns: Sequence[Column],
    dealer: Dealer,
    tag: tuple[Any, ...] = (),
) -> Iterator[tuple[Seal, Decoded, np.ndarray]]:
    """Takes topic, partition, offset and value of one Kafka partition. Yields runs with their rows' offsets."""
    seal = None
    for batch in batches:
        if not batch.num_rows:
            continue
        topics, partitions, offsets, values = batch.columns
        place = place_of(topics[0].as_py(), partitions[0].as_py())
        seal = seal or dealer.open((place, *tag))
        if (place_of(topics[-1].as_py(), partitions[-1].as_py()), place) != (seal.key[0],) * 2:
            raise RuntimeError("Spark gave one task the records of several Kafka partitions.")
        numbers = offsets.to_numpy()
        run = decoder.read_values(values, columns)
        seal.account(run, place, numbers)
        if run.rows.num_rows:
            yield seal, run, numbers[run.positions]
    if seal:
        dealer.seal(seal)
