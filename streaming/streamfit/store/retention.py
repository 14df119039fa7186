"""Which commits to keep."""

from __future__ import annotations

from collections.abc import Sequence

from streamfit.config.settings import CheckpointSettings
from streamfit.store.deltas import chain
from streamfit.store.manifest import Manifest

_INDEPENDENT_CHECKPOINTS = 2


def kept(commits: Sequence[Manifest], settings: CheckpointSettings) -> set[int]:
    """The head, the newest states, and the first of each hour and day. `commits` is oldest first.

    A state is kept as the commit that wrote it, so empty batches push nothing out. A rollback makes it new again.
    """
    written: dict[str, Manifest] = {}
    latest: dict[str, Manifest] = {}
    for commit in (each for each in commits if each.parts):
        state = commit.parts[chain(commit.parts, "model")[-1]].file
        if written.setdefault(state, commit) is commit or commit.kind == "rollback":
            latest[state] = commit
    newest = sorted(latest, key=lambda state: latest[state].sequence)[-max(settings.keep, _INDEPENDENT_CHECKPOINTS) :]
    chosen = [commits[-1], *(holders[state] for state in newest for holders in (written, latest))]
    # States that are deltas on one full checkpoint would all be lost with it.
    by_base = {commit.parts["model"].file: commit for commit in written.values()}
    if len({commit.parts["model"].file for commit in chosen if commit.parts}) < _INDEPENDENT_CHECKPOINTS:
        chosen += sorted(by_base.values(), key=lambda commit: commit.sequence)[-_INDEPENDENT_CHECKPOINTS:]
    for seconds, count in ((3600, settings.keep_hourly), (86400, settings.keep_daily)):
        firsts = {int(commit.time // seconds): commit for commit in reversed(written.values())}
        chosen += [firsts[period] for period in sorted(firsts, reverse=True)[:count]]
    return {commit.sequence for commit in chosen}
