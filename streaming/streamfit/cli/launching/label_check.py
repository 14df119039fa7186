"""The step of `streamfit check` that holds a sample of late labels against a sample of their events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from streamfit.cli.launching.findings import Finding
from streamfit.engine.accounts import Outcome
from streamfit.engine.event_reader import PIECE_BYTES, PIECE_ROWS
from streamfit.engine.loader import BatchLoader
from streamfit.join.lookup import fingerprints
from streamfit.join.reading import milliseconds, spell_time
from streamfit.sources.batch import Batch
from streamfit.sources.joined_batch import JoinedBatch, LabelInput
from streamfit_connectors.records.contract import Column


class _Sample(NamedTuple):
    rows: pd.DataFrame
    """Each record's `key` and `time`, in the order of the times."""
    first_key: str
    rejects: list[str]


def judge_labels(loader: BatchLoader, batch: JoinedBatch) -> Finding:
    keys, time = batch.keyed_by(loader.sampling(lambda timeout: batch.own_fields(timeout, not batch.transform)))
    found = [
        _judge(loader, each, _sample(loader, batch.events, keys[each.source.name], [time], "events"))
        for each in batch.labels
    ]
    return Finding("\n".join(each.text for each in found), any(each.is_warning for each in found))


def _judge(loader: BatchLoader, source: LabelInput, events: _Sample) -> Finding:
    name, join = source.source.name, source.source.join
    if not (source.batch and source.has_input):
        return Finding("\n".join([f"{name}: there is no label to try yet", *events.rejects]), is_warning=True)
    reading = loader.label_reading(source)
    labels = _sample(loader, source.batch, reading.keys, [reading.time, *reading.values.values()], "labels")
    lines = [f"{name} is {reading.origin}", *events.rejects, *labels.rejects]
    if events.rows.empty or labels.rows.empty:
        return Finding("\n".join(lines), is_warning=True)
    first, last = events.rows.time.iloc[[0, -1]]
    own = labels.rows[labels.rows.time.between(first, last + join.window_ms * bool(labels.rows.time.iloc[0] > last))]
    earlier = events.rows.assign(time=events.rows.time - join.tolerance_ms, has_event=True)
    near = pd.merge_asof(own, earlier, "time", by="key", tolerance=join.window_ms + join.tolerance_ms)
    matched = int(near.has_event.count())
    lines[0] += f", and {matched:,} of the {len(own):,} labels from the sampled events' time have an event"
    if is_poor := 2 * matched <= len(own):
        for side, each in (("events", events), ("labels", labels)):
            span = " to ".join(map(spell_time, each.rows.time.iloc[[0, -1]]))
            lines.append(f"the {side} are dated {span}, with keys such as {each.first_key}")
    return Finding("\n".join(lines), is_warning=is_poor or len(lines) > 1)


def _sample(loader: BatchLoader, batch: Batch, keys: Sequence[Column], others: Sequence[Column], side: str) -> _Sample:
    """The first of the `others` is the time."""
    attempt = loader.receive(batch, (*keys, *others))
    rejects = [
        f"of the {side}, {each.count:,} {each.cause}, such as {each.origin}: {each.reason}"
        for each in Outcome.of(batch, attempt.splits, None).by_cause()
    ]
    if not (rows := next(attempt.pieces(PIECE_ROWS, PIECE_BYTES), None)):
        return _Sample(pd.DataFrame(), "", rejects)
    own = rows.columns[: len(keys)]
    frame = pd.DataFrame({"key": fingerprints(own), "time": milliseconds(rows.column(len(keys)))})
    return _Sample(frame.sort_values("time"), ", ".join(repr(each[0].as_py()) for each in own), rejects)
