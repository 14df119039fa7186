"""Reads a joined batch's events into the driver, and in a backlog the next batch's while the nodes train."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import numpy as np
import pyarrow as pa

from streamfit.engine.loader import BatchLoader
from streamfit.engine.spool import Spool
from streamfit.features.profile import surveyed_columns
from streamfit.join.columns import stored_name
from streamfit.join.lookup import fingerprints
from streamfit.join.reading import milliseconds
from streamfit.protocol.splits import Key, SplitReport
from streamfit.sources.batch import Batch
from streamfit.sources.joined_batch import JoinedBatch
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, sources

log = logging.getLogger("streamfit")
PIECE_ROWS, PIECE_BYTES = 250_000, 48 << 20
"""The most of a batch that is joined at a time."""


@dataclass(frozen=True)
class Events:
    """Some events, as `Join.add_events` takes them."""

    keys: dict[str, np.ndarray]
    times: np.ndarray
    columns: dict[str, pa.Array]


@dataclass(frozen=True)
class EventColumns:
    """What is read of each event."""

    stored: list[Column]
    keys: dict[str, list[Column]]
    """For each source of labels."""
    time: Column

    @classmethod
    def of(cls, batch: JoinedBatch, fields: Sequence[Column], needed: Sequence[Column]) -> EventColumns:
        """What the models need, and any other field as it comes. A record is never rejected for one of those."""
        read = [name for column in needed for name in sources(column)]
        others = [each for each in fields if each.name and not find_column(each.name, read)]
        blobs = (
            Column(each.name, "binary", each.shape, loose=True, lenient=True)
            for each in others
            if each.dtype == "binary"
        )
        return cls([*needed, *surveyed_columns(others), *blobs], *batch.keyed_by(fields))

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(dict.fromkeys([*self.stored, *(each for own in self.keys.values() for each in own), self.time]))

    def split(self, rows: pa.RecordBatch) -> Events:
        arrays = dict(zip(self.columns, rows.columns, strict=True))
        found = {own: fingerprints([arrays[each] for each in own]) for own in set(map(tuple, self.keys.values()))}
        keys = {name: found[tuple(own)] for name, own in self.keys.items()}
        return Events(keys, milliseconds(arrays[self.time]), {stored_name(each): arrays[each] for each in self.stored})


@dataclass(frozen=True)
class EventsRead:
    """A batch's events, with all that they depend on."""

    request: object
    splits: dict[Key, SplitReport]
    events: Spool[Events]
    starts: list[float]
    """About each piece's earliest time. Pieces follow files and partitions, so they may cover the same hours."""


class EventReader:
    """The chief has one inbox for the driver, so `settle` must precede any other use of it."""

    def __init__(self, loader: BatchLoader, folder: Path, prepare_thread: Callable[[], None]) -> None:
        self._loader, self._folder, self._prepare_thread = loader, folder, prepare_thread
        self._ahead: Future[EventsRead | None] | None = None
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        Thread(target=self._serve, name="streamfit-read-ahead", daemon=True).start()

    def settle(self) -> None:
        if self._ahead:
            self._ahead.result()

    def read(self, batch: Batch, columns: EventColumns) -> EventsRead:
        """The caller closes its spool."""
        found, self._ahead = self._ahead and self._ahead.result(), None
        if found and found.request == _request(batch, columns):
            batch.require_complete(found.splits)
            return found
        if found:
            found.events.close()
        return self._read(batch, columns)

    def read_ahead(self, plan: Callable[[], Batch | None], columns: EventColumns) -> None:
        """Whatever fails here fails again in that batch's own turn, and is dealt with then."""
        self._ahead = future = Future[EventsRead | None]()

        def work() -> None:
            try:
                self._prepare_thread()
                batch = plan()
                future.set_result(self._read(batch, columns) if batch else None)
            except BaseException as error:
                log.debug("The next batch could not be read ahead: %r", error)
                future.set_result(None)

        self._work.put(work)

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            work()

    def _read(self, batch: Batch, columns: EventColumns) -> EventsRead:
        request, attempt = _request(batch, columns), self._loader.receive(batch, columns.columns)
        spool, starts = Spool[Events](self._folder), []
        for rows in attempt.pieces(PIECE_ROWS, PIECE_BYTES):
            spool.add(events := columns.split(rows), rows.nbytes)
            starts.append(float(np.quantile(events.times, 0.01, method="lower")))
        return EventsRead(request, attempt.splits, spool, starts)


def _request(batch: Batch, columns: EventColumns) -> object:
    position = batch.position
    offsets = [each and each["offsets"] for each in (position.start, position.end)]
    return position.batch, position.files, offsets, batch.lost_offsets, batch.own_rejects.causes, columns
