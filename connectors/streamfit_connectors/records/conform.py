"""Typed Arrow data and Python records to the wanted columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .checks.batches import batch_leaves
from .checks.objects import ObjectFields
from .checks.rows import RowChecker, show, value_at
from .contract import Cause, Column, Decoded, Reject
from .formats import DEFAULTS
from .infer import is_surveyed, unasked_in_batch, unasked_in_objects
from .names import Names, sources
from .rejects import Faults, no_rows

_FIELDS_SHOWN = 20


def conform(
    batch: pa.RecordBatch,
    columns: Sequence[Column],
    *,
    positions: np.ndarray | None = None,
    record: Callable[[int], object] | None = None,
    max_pixels: int = DEFAULTS.max_image_pixels,
) -> Decoded:
    """Check and convert a batch.

    Positions are row indexes unless they are given. `record` gives a row as its reject should show it.
    """
    count = batch.num_rows
    fields = batch_leaves(batch, (name for column in columns for name in sources(column)))
    names = Names(name for name, _ in fields)
    if reason := names.lacking(columns):
        return no_rows(columns, [Reject(None, Cause.MISSING_COLUMN, reason, count=count)] if count else [], count)

    def describe(row: int) -> str:
        return ", ".join(f"{name}={show(value_at(array, row))}" for name, array in fields[:_FIELDS_SHOWN])

    def fetch(column: Column) -> pa.Array:
        index = names.index(column.name)
        return pa.nulls(count) if index is None else fields[index][1]

    faults = Faults(np.arange(count) if positions is None else positions, record or describe)
    run = _check(faults, columns, fetch, max_pixels)
    return replace(run, found=[*run.found, *unasked_in_batch(batch, columns)]) if is_surveyed(columns) else run


def conform_objects(
    records: Sequence[Mapping[str, Any]],
    columns: Sequence[Column],
    *,
    positions: np.ndarray | None = None,
    record: Callable[[int], object] | None = None,
    max_pixels: int = DEFAULTS.max_image_pixels,
    base64: bool = False,
) -> Decoded:
    """The same for dictionaries. They have no common header, so an absent field is a missing value.

    `base64` says that binary values are written as text in that way, as in JSON.
    """
    faults = Faults(np.arange(len(records)) if positions is None else positions, record or records.__getitem__)
    strays = [row for row, each in enumerate(records) if type(each) is not dict and not isinstance(each, Mapping)]
    faults.add(np.array(strays, int), Cause.MALFORMED, "the record has no named fields")
    usable = [{} if bad else each for each, bad in zip(records, faults.bad, strict=True)] if strays else records
    run = _check(faults, columns, ObjectFields(usable, faults, max_pixels, base64).fetch, max_pixels)
    return replace(run, found=[*run.found, *unasked_in_objects(usable, columns)]) if is_surveyed(columns) else run


def _check(faults: Faults, columns: Sequence[Column], fetch: Callable[[Column], pa.Array], max_pixels: int) -> Decoded:
    checker = RowChecker(faults, max_pixels)
    for column in columns:
        checker.add_fields(column, fetch)
    return checker.finish()
