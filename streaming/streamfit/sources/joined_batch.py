"""A batch of events, and the labels that were read with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamfit.config.labels import LabelSource
from streamfit.ingest.routing import BatchRouting, Key, SplitReport
from streamfit.join.reading import Fields, LabelReading
from streamfit.protocol.errors import InputError
from streamfit.protocol.schema import from_fields
from streamfit.sources.batch import Batch, EmptyBatch
from streamfit.store.manifest import Manifest
from streamfit.store.waiting import LabelState
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, sources

WAITING_EVENTS = "an event that had been waiting"
"""The place of those that are rejected when they are due."""


@dataclass
class LabelInput:
    """One source's share of a batch. It has no `batch` if the range was logged before the job had that source."""

    source: LabelSource
    batch: Batch | None
    state: LabelState

    def __post_init__(self) -> None:
        self.fields = from_fields(self.state.fields)
        """Those of its first records. They are kept, so that a stray record cannot change what the label is."""

    @property
    def has_input(self) -> bool:
        return bool(self.batch and not isinstance(self.batch, EmptyBatch))

    def reading(self, timeout: float, with_classes: Sequence[str] = ()) -> LabelReading:
        """Samples the batch if the kept fields will not do."""
        batch = self.batch if self.has_input else None

        def of_fields() -> LabelReading:
            known = Fields(self.fields, batch.message_column if batch else str, self.source.section, "labels")
            return LabelReading.of(self.source, known, with_classes)

        if batch and self.fields:
            try:
                return of_fields()
            except InputError:
                batch.admit_new_columns()
        if batch:
            self.fields = batch.fields(self.source.join.key.labels or (), timeout, extended=True) or self.fields
        return of_fields()


class JoinedBatch(Batch):
    """The engine joins its parts. As a plain batch, for a trial, it gives the events with 0 for every label."""

    def __init__(self, events: Batch, labels: Sequence[LabelInput]) -> None:
        sides = {each.source.name: each.batch.position.as_side() for each in labels if each.batch}
        super().__init__(events.position.model_copy(update={"labels": sides}))
        self.events, self.labels = events, labels
        self.plan_next: Callable[[Manifest], Batch | None] = lambda head: None
        """Plans the events of the batch after it, if that has been logged and has any."""
        self.passed_over, self.transform, self.may_be_void = events.passed_over, events.transform, events.may_be_void
        self.own_rejects, self.decoded_fields = events.own_rejects, events.decoded_fields
        self._label_names = [label for each in labels for label in each.source.labels]

    def own_fields(self, timeout: float, extended: bool) -> list[Column]:
        """The events' columns. One that is named like a label is not read."""
        found = self.events.fields(self.labels[0].source.join.key.events or (), timeout, extended)
        return [each for each in found if not find_column(each.name, self._label_names)]

    def keyed_by(self, fields: Sequence[Column]) -> tuple[dict[str, list[Column]], Column]:
        """The events' key for each source, and their time. Raises InputError if `fields` lacks one."""
        keys, times = {}, []
        for source in (each.source for each in self.labels):
            known, keying = (
                Fields(fields, self.events.message_column, source.section, "events"),
                source.join.keying("events"),
            )
            keys[source.name] = known.keys(keying)
            times.append(known.time(keying))
        return keys, times[0]

    def require_columns(self) -> None:
        """Raises InputError for a key, a time or a label that the records lack, where that takes no transform."""
        if not self.transform:
            self.keyed_by(self.own_fields(0, extended=True))
        for each in (each for each in self.labels if each.batch and not each.batch.transform):
            each.reading(0)

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        types = {label: dtype for each in self.labels for label, dtype in each.reading(timeout).types.items()}
        own = self.own_fields(timeout, extended)
        return own and [*own, *(Column(label, dtype, loose=True) for label, dtype in types.items())]

    def admit_new_columns(self) -> None:
        self.events.admit_new_columns()

    def send(self, routing: BatchRouting) -> None:
        def blank(column: Column) -> Column:
            is_label = set(sources(column)) <= set(self._label_names)
            return replace(column, name=f"(no {column.name})", parts=(), classes=(), fill=0) if is_label else column

        self.events.send(replace(routing, columns=tuple(map(blank, routing.columns))))
        self.is_void = self.events.is_void

    def revise(self, timeout: float) -> None:
        self.events.revise(timeout)

    def order(self) -> Iterator[Key]:
        return self.events.order()

    def require_complete(self, splits: Mapping[Key, SplitReport]) -> None:
        self.events.require_complete(splits)

    def origin(self, place: Any, position: int | None, splits: Mapping[Key, SplitReport]) -> str:
        return place if place == WAITING_EVENTS else self.events.origin(place, position, splits)
