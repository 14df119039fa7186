"""Puts a job's models, its catching up and its changes into words, for `status` and for the live view."""

from __future__ import annotations

from collections.abc import Sequence

from streamfit.config.quantities import spell_duration
from streamfit.store.manifest import Challenger, Manifest, ModelAccount


def spell_catch_up(head: Manifest, seconds_left: float | None = None) -> str:
    """Empty unless a backfill or a replay is under way."""
    if not head.catch_up:
        return ""
    kind, done = head.catch_up
    if head.replay:
        left = _counted(head.replay.until - head.position.next_batch, "batch", "batches")
    else:
        left = _counted(head.position.backfill.files_left if head.position.backfill else 0, "file", "files")
    time = "" if seconds_left is None else f", about {spell_duration(max(round(seconds_left), 1))}"
    return f"{kind} {int(100 * done)}%, {left} left{time}"


def model_table(head: Manifest) -> list[str]:
    """A line for each model, under a heading. Empty for a job with no challenger."""
    if not head.challengers:
        return []
    rows = [("", "role", "recent loss", "against the champion")]
    rows += [(name, each.standing()["role"], _loss(each), _difference(each)) for name, each in head.accounts.items()]
    return aligned(rows)


def spell_challengers(head: Manifest) -> str:
    """The same in one line, for a log."""
    learning = (each for each in head.challengers.values() if each.comparison and each.comparison.judged.blocks)
    return "  ".join(f"[{each.name} {_margin(each)}]" for each in learning)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _loss(account: ModelAccount) -> str:
    return f"{account.recent_scores['loss']:.4g}" if "loss" in account.recent_scores else ""


def _difference(account: ModelAccount) -> str:
    if not isinstance(account, Challenger):
        return ""
    if account.retired:
        return " ".join(account.retired.split())
    if not (account.comparison and account.comparison.judged.blocks):
        return "not compared yet"
    return f"{_margin(account)} over {account.comparison.judged.rows:,.0f} rows"


def _margin(account: Challenger) -> str:
    assert account.comparison is not None
    bound = account.comparison.bound
    return f"{account.comparison.judged.mean:+.3g} ± {'?' if bound is None else format(bound, '.2g')}"


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
