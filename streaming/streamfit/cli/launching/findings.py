"""What `check` makes of a sample's rejects."""

from __future__ import annotations

from dataclasses import dataclass

from streamfit.config.settings import ModelSettings
from streamfit.engine.accounts import Outcome
from streamfit.protocol.errors import InputError
from streamfit_connectors.records.contract import Cause

_MOST = 0.5


@dataclass(frozen=True)
class Finding:
    """The result of a check that did not fail."""

    text: str
    is_warning: bool = False


NO_RECORDS = Finding("it can be read, but it is empty, so the model was not tried on it")


def judge_rejects(outcome: Outcome, settings: ModelSettings) -> Finding:
    """Warns if some records were rejected, and raises InputError if most were. Tombstones do not count.

    A job that sets `max_reject_fraction` is held to that instead.
    """
    causes = [each for each in outcome.by_cause() if each.cause != Cause.TOMBSTONE]
    rejected = sum(each.count for each in causes)
    summary = f"the model scored {outcome.rows:,} records, and {rejected:,} were rejected"
    if not rejected:
        return Finding(summary) if outcome.rows else NO_RECORDS
    listed = "".join(f"\n{each.count:,} {each.cause}, such as {each.origin}: {each.reason}" for each in causes)
    remedy = "Correct `format`, `label`, `fill` or the model's inputs"
    if not outcome.rows:
        raise InputError(f"No record of the sample can be used. {remedy}.{listed}")
    limit = settings.max_reject_fraction if "max_reject_fraction" in settings.model_fields_set else _MOST
    if (share := rejected / (rejected + outcome.rows)) > limit:
        raise InputError(
            f"{rejected:,} of the sample's {rejected + outcome.rows:,} records ({share:.0%}) were rejected. "
            f"{remedy}, or set `max_reject_fraction` above that share if it is expected.{listed}"
        )
    return Finding(summary + listed, is_warning=True)
