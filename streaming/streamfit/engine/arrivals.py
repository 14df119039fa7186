"""Reads a joined batch: its labels into the join, and its events into a spool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.config.settings import ModelSettings
from streamfit.engine import accounts
from streamfit.engine.accounts import Outcome
from streamfit.engine.loader import BatchLoader
from streamfit.engine.policies import reject_limit
from streamfit.engine.spool import Spool
from streamfit.features.profile import surveyed_columns
from streamfit.join.columns import stored_name
from streamfit.join.join import Join
from streamfit.join.lookup import fingerprints
from streamfit.join.reading import LabelReading, milliseconds
from streamfit.protocol.errors import InputError
from streamfit.protocol.schema import to_fields
from streamfit.protocol.splits import Key, SplitReport
from streamfit.sources.joined_batch import JoinedBatch, LabelInput
from streamfit.store.manifest import Manifest
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, sources

PIECE_ROWS, PIECE_BYTES = 250_000, 32 << 20
"""The most that the driver holds of a batch at a time."""


@dataclass(frozen=True)
class Events:
    """Some events, as `Join.add_events` takes them."""

    keys: dict[str, np.ndarray]
    times: np.ndarray
    columns: dict[str, pa.Array]


@dataclass
class LabelsRead:
    """What reading a batch's labels showed."""

    count: int = 0
    rejects: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    untrained_files: list[str] = field(default_factory=list)


def read_labels(
    loader: BatchLoader,
    labels: LabelInput,
    reading: LabelReading,
    join: Join,
    base: Manifest,
    settings: ModelSettings,
    found: LabelsRead,
) -> None:
    """Labels that have stopped fitting stop the job, as their events would pass for ones that got none."""
    batch, name = labels.batch, labels.source.name
    assert batch is not None
    attempt, own = loader.receive(batch, reading.columns), join.sources[name]
    outcome = Outcome.of(batch, attempt.splits, None)
    is_new = own.labels.counts["read"] == own.labels.counts["rejected"]
    account = base.model_copy(
        update={"recent_rejects": labels.state.recent_rejects, "model": None if is_new else base.model}
    )
    try:
        if is_new:
            accounts.fail_if_all_rejected(outcome)
        recent = reject_limit.admit(
            account, outcome, *reject_limit.splits_of(batch, attempt.splits), settings.max_reject_fraction
        )
    except InputError as error:
        raise InputError(f"[{labels.source.section}]: {error}") from None
    for rows in attempt.pieces(PIECE_ROWS, PIECE_BYTES):
        join.add_labels(name, *reading.split(rows))
    rejected = outcome.causes.total()
    own.labels.counts.update(read=rejected, rejected=rejected)
    update: dict[str, Any] = {"recent_rejects": recent}
    if outcome.rows:
        update |= {"fields": to_fields(labels.fields), "decoded_fields": batch.decoded_fields}
    own.state = own.state.model_copy(update=update)
    found.count += outcome.rows
    found.rejects += outcome.rejects
    found.untrained_files += [*batch.passed_over, *batch.files_rejected_whole(attempt.splits)]
    for each in outcome.by_cause():
        found.warnings.append(f"of the labels, {each.count:,} {each.cause}, first {each.origin}: {each.reason}.")


def read_events(
    loader: BatchLoader, batch: JoinedBatch, fields: Sequence[Column], needed: Sequence[Column], spool: Spool[Events]
) -> dict[Key, SplitReport]:
    """Reads what the models need, and any other field as it comes. A record is never rejected for one of those."""
    keys, time = batch.keyed_by(fields)
    read = [name for column in needed for name in sources(column)]
    others = [each for each in fields if each.name and not find_column(each.name, read)]
    stored = [*needed, *surveyed_columns(others), *(_lenient(each) for each in others if each.dtype == "binary")]
    columns = tuple(dict.fromkeys([*stored, *(each for own in keys.values() for each in own), time]))
    attempt = loader.receive(batch.events, columns)
    for rows in attempt.pieces(PIECE_ROWS, PIECE_BYTES):
        arrays = dict(zip(columns, rows.columns, strict=True))
        found = {own: fingerprints([arrays[each] for each in own]) for own in set(map(tuple, keys.values()))}
        by_source = {name: found[tuple(own)] for name, own in keys.items()}
        spool.add(Events(by_source, milliseconds(arrays[time]), {stored_name(each): arrays[each] for each in stored}))
    return attempt.splits


def _lenient(column: Column) -> Column:
    return Column(column.name, column.dtype, column.shape, loose=True, lenient=True)
