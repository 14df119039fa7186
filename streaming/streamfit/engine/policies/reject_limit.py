"""Applies `max_reject_fraction` to a micro-batch, before it is committed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamfit.engine.accounts import Outcome
from streamfit.engine.policies.rejects import FILES, RECORDS, Count, excess, extended, total
from streamfit.protocol.errors import InputError
from streamfit.protocol.splits import Key, Place, SplitReport, last_blocks
from streamfit.sources.batch import Batch
from streamfit.sources.files.batch import FileBatch
from streamfit.store.manifest import Manifest
from streamfit.store.watches import RecentRejects, RejectWindow
from streamfit_connectors.records.contract import Cause

_UNCOUNTED = (Cause.TOMBSTONE, Cause.LOST_FILE)
"""Stopping would save none of these, nor an empty file."""
_OF_WHOLE_FILES = (Cause.WRONG_FORMAT, Cause.UNREADABLE_FILE, Cause.TOO_LARGE, Cause.MALFORMED)
_CAUSES_NAMED = 3


def splits_of(batch: Batch, reports: Mapping[Key, SplitReport]) -> tuple[list[SplitReport], bool]:
    """One account for each split of a file or partition of a topic, and whether they are in the order of arrival."""
    # A transform's rows and its decoder's rejects are reported apart. A key of two numbers is a Spark partition.
    filled = (key for key, report in reports.items() if report.rows or report.causes)
    if any(len(key) == 2 and all(isinstance(each, int) for each in key) for key in filled):
        return [batch.own_rejects, *(replace(report, tail=[]) for report in reports.values())], False
    places: dict[Place, list[SplitReport]] = {}
    for key, report in reports.items():
        if report.consumed or report.rows or report.causes:
            places.setdefault(key[0], []).append(report)
    return [batch.own_rejects, *(_joined(places[place]) for place in sorted(places))], isinstance(batch, FileBatch)


def admit(
    head: Manifest, outcome: Outcome, splits: Sequence[SplitReport], in_order: bool, limit: float
) -> RecentRejects:
    """The recent rejects with this batch's added. Raises InputError if the input has stopped fitting the job.

    `in_order` says that `splits` are in the order of their arrival.
    """
    before = head.recent_rejects or _from_totals(head)
    records, files = [_records(each) for each in splits], [_files(each) for each in splits]
    for window, counts, size, what in (
        (before.records, records if in_order else _interleaved(splits), RECORDS, "records were rejected"),
        (before.files, files if in_order else [total(files)], FILES, "files were rejected whole"),
    ):
        if not (head.model or outcome.rows):  # having always rejected everything is no reason to go on
            window = window.model_copy(update={"best": (size, 0)})
        if recent := excess(window, counts, size, limit):
            causes = [each for each in outcome.by_cause() if each.cause not in _UNCOUNTED][:_CAUSES_NAMED]
            examples = "".join(f"{each.count:,} {each.cause}, as {each.origin}: {each.reason}. " for each in causes)
            raise InputError(
                f"{recent.rejected:,} of the last {recent.read:,} {what}, which is more than `max_reject_fraction` "
                f"({limit:g}). This batch has {examples}It was not committed, so a corrected job will read it. "
                "To go on without those records, set `max_reject_fraction = 1`."
            )
    return RecentRejects(
        records=extended(before.records, total(records), RECORDS), files=extended(before.files, total(files), FILES)
    )


def _joined(parts: Sequence[SplitReport]) -> SplitReport:
    return SplitReport(
        parts[0].key[:1],
        rows=sum(part.rows for part in parts),
        consumed=sum(part.consumed for part in parts),
        causes=sum((Counter(part.causes) for part in parts), Counter[str]()),
        sample=[each for part in parts for each in part.sample],
        tail=last_blocks(block for part in parts for block in part.tail),
    )


def _interleaved(splits: Sequence[SplitReport]) -> list[Count]:
    """The batch's records with the partitions' tails last, as if each partition had filled at an even pace."""
    blocks: list[tuple[float, Count]] = []
    for split in splits:
        size, later = max(_records(split).read, 1), 0
        for _, rows, rejected in reversed(split.tail):
            blocks.append(((later + (rows + rejected) / 2) / size, Count(rows + rejected, rejected)))
            later += rows + rejected
    tails = [count for _, count in sorted(blocks, reverse=True)]
    whole, end = total([_records(each) for each in splits]), total(tails)
    return [Count(whole.read - end.read, whole.rejected - end.rejected), *tails]


def _from_totals(head: Manifest) -> RecentRejects:
    """For a commit that has no windows, the job's whole history stands in for them."""
    rejected = _counted(head.causes)
    history = Count(head.rows.trained + head.rows.skipped + rejected, rejected)
    files = Count(min(head.batches, FILES), 0) if history.fraction < 0.5 else Count(0, 0)
    return RecentRejects(
        records=extended(RejectWindow(), history, RECORDS), files=extended(RejectWindow(), files, FILES)
    )


def _counted(causes: Mapping[str, int]) -> int:
    return sum(count for cause, count in causes.items() if cause not in _UNCOUNTED)


def _records(split: SplitReport) -> Count:
    empty_files = sum(each.position is None and each.cause == Cause.EMPTY for each in split.sample)
    rejected = _counted(split.causes) - empty_files
    return Count(split.rows + rejected, rejected)


def _files(split: SplitReport) -> Count:
    """A file whose records were counted, as when its header lacks a column, is left to the window of records."""
    whole = sum(each.position is None and each.count == 1 and each.cause in _OF_WHOLE_FILES for each in split.sample)
    return Count(whole, whole) if whole and not split.rows else Count(int(bool(split.rows or split.consumed)), 0)
