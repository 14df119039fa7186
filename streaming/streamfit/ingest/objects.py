"""Checks and sends the Python objects of a DStream's RDD."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from streamfit.ingest.frames import partition_number
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.splits import SparkPartition
from streamfit_connectors.records.conform import conform_objects
from streamfit_connectors.records.contract import Column, Format
from streamfit_connectors.records.infer import infer_objects

_RUN = 4096


def infer(elements: Sequence[Any], decoder: Format) -> list[Column]:
    if (texts := _texts(elements)) is not None:
        return decoder.infer_values(texts)
    return infer_objects([each for each in _records(elements) if isinstance(each, dict)])


def send_objects(elements: Iterable[Any], decoder: Format, routing: BatchRouting) -> None:
    """Dictionaries and Rows are records already; text and bytes are decoded."""
    partition = partition_number()
    remaining = iter(elements)
    with routing.sender() as sender:
        split = sender.open((0, partition))
        while run := list(itertools.islice(remaining, _RUN)):
            texts = _texts(run)
            if texts is None:
                decoded = conform_objects(_records(run), routing.columns)
            else:
                decoded = decoder.read_values(texts, routing.columns)
            split.account(decoded, SparkPartition(partition), range(split.consumed, split.consumed + len(run)))
            sender.send(split, decoded.rows)
        sender.report(split)


def _texts(elements: Sequence[Any]) -> pa.Array | None:
    if not all(isinstance(each, str | bytes | bytearray) for each in elements):
        return None
    encoded = [each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in elements]
    return pa.array(encoded, pa.binary())


def _records(elements: Sequence[Any]) -> list[Any]:
    def record(element: Any) -> Any:
        if hasattr(element, "asDict"):
            return element.asDict(recursive=True)
        return element._asdict() if hasattr(element, "_asdict") else element

    return list(map(record, elements))
