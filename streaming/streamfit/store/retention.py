"""Which commits to keep."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from streamfit.config.settings import CheckpointSettings
from streamfit.store.deltas import chain
from streamfit.store.manifest import Manifest

_INDEPENDENT_CHECKPOINTS = 2
_UNDOABLE_CHANGES = 2
OLDEST_COMMITS = 1_000_000
"""How far back the thinning series reaches. That bounds the range log, which must reach as far."""


def kept(commits: Sequence[Manifest], settings: CheckpointSettings) -> set[int]:
    """The head, the newest states, a thinning series, and the first of each hour and day. `commits` is oldest first.

    A state is kept as the commit that wrote it, so empty batches push nothing out. Going back makes it new again.
    """
    written: dict[str, Manifest] = {}
    latest: dict[str, Manifest] = {}
    for commit in (each for each in commits if each.parts):
        state = commit.parts[chain(commit.parts, "model")[-1]].file
        if written.setdefault(state, commit) is commit or commit.kind in ("rollback", "replay"):
            latest[state] = commit
    newest = sorted(latest, key=lambda state: latest[state].sequence)[-max(settings.keep, _INDEPENDENT_CHECKPOINTS) :]
    head = commits[-1]
    chosen = [head, *(holders[state] for state in newest for holders in (written, latest))]
    older = {commit.sequence for commit in written.values()} - {commit.sequence for commit in chosen}
    # States that are deltas on one full checkpoint would all be lost with it.
    by_base = {commit.parts["model"].file: commit for commit in written.values()}
    if len({commit.parts["model"].file for commit in chosen if commit.parts}) < _INDEPENDENT_CHECKPOINTS:
        chosen += sorted(by_base.values(), key=lambda commit: commit.sequence)[-_INDEPENDENT_CHECKPOINTS:]
    for seconds, count in ((3600, settings.keep_hourly), (86400, settings.keep_daily)):
        firsts = {int(commit.time // seconds): commit for commit in reversed(written.values())}
        chosen += [firsts[period] for period in sorted(firsts, reverse=True)[:count]]
    undoable = [each.commit - 1 for each in head.changes if each.kind in ("migration", "replay")][-_UNDOABLE_CHANGES:]
    return {
        *(commit.sequence for commit in chosen),
        *_thinned(older, head.sequence, settings.keep_older),
        *(each for each in undoable if head.sequence - each <= OLDEST_COMMITS),
    }


def _thinned(older: Collection[int], head: int, count: int) -> list[int]:
    """Drops the commit whose neighbours are closest in the ratio of their ages, until `count` are left.

    Ages count in commits, as a backfill makes a month's in minutes.
    """
    ages = sorted(head - each for each in older if head - each <= OLDEST_COMMITS)
    while len(ages) > count:
        # The newest is held against its own age, and the oldest against the job's.
        around = [ages[0], *ages, min(head, OLDEST_COMMITS)]
        del ages[min(range(len(ages)), key=lambda place: around[place + 2] / around[place])]
    return [head - age for age in ages]
