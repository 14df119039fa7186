"""Reads a batch's labels into the join."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from streamfit.config.settings import ModelSettings
from streamfit.engine import accounts
from streamfit.engine.accounts import Outcome
from streamfit.engine.event_reader import PIECE_BYTES, PIECE_ROWS
from streamfit.engine.loader import BatchLoader
from streamfit.engine.policies import reject_limit
from streamfit.join.join import Join
from streamfit.join.reading import LabelReading
from streamfit.protocol.errors import InputError
from streamfit.protocol.schema import to_fields
from streamfit.sources.joined_batch import LabelInput
from streamfit.store.manifest import Manifest

log = logging.getLogger("streamfit")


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
        if is_new:
            log.info("The label %r is %s.", name, reading.origin)
        update |= {"fields": to_fields(labels.fields), "decoded_fields": batch.decoded_fields}
    own.state = own.state.model_copy(update=update)
    found.count += outcome.rows
    found.rejects += outcome.rejects
    found.untrained_files += [*batch.passed_over, *batch.files_rejected_whole(attempt.splits)]
    for each in outcome.by_cause():
        found.warnings.append(f"of the labels, {each.count:,} {each.cause}, first {each.origin}: {each.reason}.")
