"""Puts a job's models, its catching up and its changes into words, for `status` and for the live view."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from streamfit.config.quantities import spell_duration
from streamfit.engine.policies.comparison import FEWEST_BLOCKS
from streamfit.store.manifest import Challenger, Manifest, ModelAccount, ModelRecord
from streamfit.store.waiting import OF_LABELS


def spell_catch_up(head: Manifest, seconds_left: float | None = None) -> str:
    """Empty unless a backfill or a replay is under way."""
    if not head.catch_up:
        return ""
    kind, done = head.catch_up
    if head.replay:
        left = counted(head.replay.until - head.position.next_batch, "batch", "batches")
    else:
        left = counted(head.position.backfill.files_left if head.position.backfill else 0, "file", "files")
    time = "" if seconds_left is None else f", about {spell_duration(max(round(seconds_left), 1))}"
    return f"{kind} {int(100 * done)}%, {left} left{time}"


def spell_undone(before: Manifest, after: Manifest) -> Iterator[str]:
    """What a rollback has undone, besides learning."""
    if after.name != before.name:
        yield f"The champion is {after.name} again, and no longer {before.name}."
    for name, account in before.accounts.items():
        earlier = after.accounts[name].model if name in after.accounts else None
        if account.model and not earlier:
            yield f"{name} had no state then. If it is still in the job, it begins from the champion's."
        elif account.model and earlier and _differ(earlier, account.model):
            yield f"{name} was another model then. Put the job's files back as they were, or run `streamfit migrate`."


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


def _differ(earlier: ModelRecord, later: ModelRecord) -> bool:
    """An early release recorded less of a model."""
    return any(later.fingerprint.get(group, each) != each for group, each in earlier.fingerprint.items())


def _loss(account: ModelAccount) -> str:
    return f"{account.recent_scores['loss']:.4g}" if "loss" in account.recent_scores else ""


def _difference(account: ModelAccount) -> str:
    if not isinstance(account, Challenger):
        return ""
    if account.retired:
        return " ".join(account.retired.split())
    if not (account.comparison and account.comparison.judged.blocks):
        return "not compared yet"
    judged = account.comparison.judged
    wait = max(FEWEST_BLOCKS - judged.blocks, 0) * judged.rows / judged.blocks
    return f"{_margin(account)} over {judged.rows:,.0f} rows" + (f"; a bound after {wait:,.0f} more" if wait else "")


def _margin(account: Challenger) -> str:
    assert account.comparison is not None
    bound = account.comparison.bound
    return f"{account.comparison.judged.mean:+.3g} ± {'?' if bound is None else format(bound, '.2g')}"


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def spell_rows(head: Manifest) -> list[str]:
    return [f"{count:,} {outcome}" for outcome, count in head.rows if outcome != "waiting" or head.join]


def label_lines(head: Manifest) -> list[str]:
    """For each source of late labels: what became of its labels, and of the events."""
    lines = []
    for name, state in head.join.labels.items() if head.join else ():
        status = state.status()
        labels = [f"{status[key]:,} {key}" for key in (*OF_LABELS, "waiting") if status[key] or key == "matched"]
        events = [f"{count:,} {key.replace('_', ' ')}" for key, count in status["events"].items() if count]
        if (delay := status["mean_delay_seconds"]) is not None:
            events.append(f"mean delay {spell_duration(delay)}")
        silence = f"; silent for {spell_duration(status['silence_seconds'])}" * state.is_silent
        lines.append(f"{name}: {status['read']:,} read = {' + '.join(labels)}{silence}")
        lines += [f"  events: {', '.join(events)}"] * bool(events)
    return lines
