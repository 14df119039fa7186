"""Which commits to keep."""

from __future__ import annotations

from collections.abc import Sequence

from streamfit.checkpoints.manifest import Manifest
from streamfit.config.settings import CheckpointSettings

_INDEPENDENT_CHECKPOINTS = 2


def kept(commits: Sequence[Manifest], settings: CheckpointSettings) -> set[int]:
    """The head, and the commits that wrote the newest states. `commits` is oldest first."""
    writers: dict[str, Manifest] = {}
    for commit in commits:
        if commit.parts:
            writers.setdefault(commit.parts["model"].file, commit)
    states = list(writers.values())
    chosen = [commits[-1], *states[-max(settings.keep, _INDEPENDENT_CHECKPOINTS) :]]
    for seconds, count in ((3600, settings.keep_hourly), (86400, settings.keep_daily)):
        firsts = {int(state.time // seconds): state for state in reversed(states)}
        chosen += [firsts[period] for period in sorted(firsts, reverse=True)[:count]]
    return {commit.sequence for commit in chosen}
