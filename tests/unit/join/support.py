"""Runs the join as the engine does, with no nodes. Each batch starts from the state as a commit would store it."""

from collections import Counter

import numpy as np
import pyarrow as pa

from streamfit.config.labels import late_labels, parse_labels
from streamfit.config.settings import ModelSettings
from streamfit.config.sources import parse_source
from streamfit.join.columns import ModelColumns, stored_name
from streamfit.join.files import PartFiles
from streamfit.join.join import Join
from streamfit.join.lookup import fingerprints
from streamfit.protocol.ranges import Look, Position
from streamfit.protocol.schema import late_share_column, weight_column
from streamfit.store.waiting import JoinState
from streamfit_connectors.records.contract import Column
from tests.offline_join import START, Event, Label

ID = Column("id", "int64")
NOW = START + 10**10
SECOND, IDLE = 1000, (10**6, 10**6)


def events(first, past):
    """One a second."""
    return [Event(each, str(each), START + each * SECOND) for each in range(first, past)]


def clicks(first, past, delay=5, every=2):
    return [Label(str(each), START + (each + delay) * SECOND) for each in range(first, past) if not each % every]


def sources_of(label="y", **keys):
    table = {"path": "/labels", "key": "key", "time": "time"} | keys
    return parse_labels(table, ModelSettings(label=label), parse_source({"path": "/events"}))


class Joining:
    def __init__(self, folder, label="y", **keys):
        self._label, self._keys = label, keys
        self.files = PartFiles(folder, 1, None)
        self.state, self.batches = JoinState(), 0
        self.rows, self.closed, self.fates = [], [], Counter()
        self.change()

    def change(self, **keys):
        self.sources = sources_of(self._label, **self._keys | keys)
        names = [label for each in self.sources for label in each.labels]
        self._types = dict.fromkeys(names, pa.float64())
        made = [*map(weight_column, names), *map(late_share_column, late_labels(self.sources).corrected)]
        self.columns = ModelColumns(
            [ID, *(Column(name, "float32", interval=(0, 5)) for name in names), *made], self.sources
        )

    def batch(self, events=(), labels=(), events_left=False, labels_left=False, reachable=True, idle=(0, 0), now=NOW):
        """`labels` may be a dictionary by source. It returns the rows that are learned."""
        heard = Look(time_ms=now, is_at_end=not labels_left, idle_ms=idle[1]) if reachable else None
        sides = {each.name: Position(look=heard) for each in self.sources}
        position = Position(look=Look(time_ms=now, is_at_end=not events_left, idle_ms=idle[0]), labels=sides)
        self.batches += 1
        join = Join(self.sources, self._types, self.state, position, self.files, self.batches)
        for name, own in (labels if isinstance(labels, dict) else {self.sources[0].name: labels}).items():
            if own:
                join.add_labels(name, *_keys_and_times(own), {name: pa.array([float(each.value) for each in own])})
        if events:
            keys, times = _keys_and_times(events)
            join.add_events(
                dict.fromkeys(sides, keys), times, {stored_name(ID): pa.array([each.id for each in events])}
            )
        join.set_watermarks()
        rows = [row for lesson in join.release(self.columns) for row in lesson.rows.to_pylist()]
        for closed in join.close(self.columns):
            ids = closed.rows[stored_name(ID)].take(closed.labelled.positions).to_pylist()
            self.closed += zip(ids, *(each.to_pylist() for each in closed.labelled.labels.values()), strict=True)
        join.tidy()
        self.state = JoinState.model_validate_json(join.state().model_dump_json())
        self.files.drop_others({each.file for each in self.state.files()}, self.batches)
        self.rows += rows
        self.fates.update({fate.name.lower(): count for fate, count in join.fates.items()})
        return rows

    @property
    def learned(self):
        return [(row["id"], row["y"]) for row in self.rows]

    @property
    def waiting(self):
        return self.state.events - self.fates.total()

    def status(self, name="y"):
        return self.state.labels[name].status()


def _keys_and_times(rows):
    return fingerprints([pa.array([each.key for each in rows])]), np.array([each.time for each in rows], np.int64)
