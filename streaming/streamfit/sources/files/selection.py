"""Which of a directory's files a job reads, in what order, and how many to a batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, takewhile

from wcmatch import glob

from streamfit.config.sources import DirectorySource
from streamfit.protocol.ranges import Position
from streamfit.sources.files.directory import is_finished
from streamfit.sources.files.tables import TableGuard
from streamfit_connectors.filesystems.contract import Folder

_BACKLOG_FILES, _BACKLOG_BYTES = 100, 16 << 20
"""Unless the job sets a limit, a batch from a backlog of more files takes as many as fit in these bytes."""


def matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    """Tests a file's name under a directory. A glob with no slash fits at any depth, and a folder's fits all in it."""
    rooted = [
        each.removeprefix("./").strip("/") if "/" in each.rstrip("/") else f"**/{each.rstrip('/')}" for each in globs
    ]
    literal = [f"**/{glob.escape(each[3:])}" if each.startswith("**/") else glob.escape(each) for each in rooted]
    patterns = [each + within for each in (*rooted, *literal) for within in ("", "/**")]
    return glob.compile(patterns, flags=glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX, limit=0).match


def path_order(name: str) -> list[list[str | int]]:
    """Sorts folder by folder, and digits as numbers, since Spark writes `month=2` and `month=10`."""
    steps = (re.split(r"([0-9]+)", step) for step in name.split("/"))
    return [[int(each) if place % 2 else each for place, each in enumerate(step)] for step in steps]


class Selection:
    """The keys `include`, `exclude`, `order` and `max_files_per_batch`."""

    def __init__(self, settings: DirectorySource) -> None:
        self._includes = matcher(settings.include) if settings.include else None
        self._excludes = matcher(settings.exclude) if settings.exclude else None
        self.is_by_path = settings.order == "path"
        self.max_files = settings.max_files_per_batch
        self._batches_grow = "max_files_per_batch" not in settings.model_fields_set

    def accepts(self, name: str) -> bool:
        is_left_out = (self._includes and not self._includes(name)) or (self._excludes and self._excludes(name))
        return is_finished(name) and not is_left_out

    def ordered(self, dates: Mapping[str, int]) -> list[str]:
        """Takes each file's modification time."""
        if self.is_by_path:
            return sorted(dates, key=lambda name: (path_order(name), name))
        return sorted(dates, key=lambda name: (dates[name], name))

    def listed(self, folder: Folder, guard: TableGuard) -> list[str]:
        """The files that a new job would train, in that order."""
        dates = {name: info.modified_ms for name, info in folder.walk().items() if self.accepts(name)}
        return guard.admit(self.ordered(dates), Position())[0]

    def batch_length(self, waiting: int, sizes: Iterable[int]) -> int:
        """How many of the waiting files, whose sizes these are, the next batch takes."""
        if not self._batches_grow or waiting <= _BACKLOG_FILES:
            return self.max_files
        return max(sum(1 for _ in takewhile(lambda size: size <= _BACKLOG_BYTES, accumulate(sizes))), self.max_files)
