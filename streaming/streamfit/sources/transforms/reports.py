"""Brings each split's report from the decoding tasks to the driver, through one Spark accumulator."""

from __future__ import annotations

import uuid
from functools import cache
from typing import TYPE_CHECKING, Any

from streamfit.ingest.decoding import DecodeReport, Mailbox, Place

if TYPE_CHECKING:
    from pyspark import SparkContext

_Reports = dict[str, dict[Place, DecodeReport]]


class _ByPlace:
    """Merges reports by mailbox and place, so that a task that runs again adds nothing."""

    def zero(self, _: _Reports) -> _Reports:
        return {}

    def addInPlace(self, ours: _Reports, theirs: _Reports) -> _Reports:
        for name, reports in theirs.items():
            ours.setdefault(name, {}).update(reports)
        return ours


@cache
def _accumulator(context: SparkContext) -> Any:
    """PySpark never lets an accumulator go, so all batches share one."""
    return context.accumulator({}, _ByPlace())  # type: ignore[arg-type]


def new_mailbox(context: SparkContext) -> Mailbox:
    return Mailbox(_accumulator(context), uuid.uuid4().hex)


def take_reports(mailbox: Mailbox) -> dict[Place, DecodeReport]:
    """The reports of the tasks that have succeeded. The mailbox is then empty."""
    return mailbox.accumulator.value.pop(mailbox.name, {})
