"""Measures a directory's backlog, and notices files that Spark will pass over."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from streamfit.observability.lag import Lag
from streamfit.store.manifest import Manifest
from streamfit_connectors.filesystems.contract import Folder

log = logging.getLogger("streamfit")
_NAMED_AT_ONCE = 20
_SLOW_COMMIT_SECONDS = 600
_WARNINGS = {
    "changed": "%s has changed since it was listed. A name is read only once, so drop new data under a new one.",
    "missed": "%s will not be trained: textFileStream takes only files dated within the last minute, and since "
    'its first start. kind = "files" reads every file.',
}

_UNCOMMITTED = "%s is not trained, as the log of the table or stream that writes its folder does not list it."


class DirectoryLagProbe:
    interval = 1.0

    def __init__(
        self,
        folder: Folder,
        accepts: Callable[[str], bool],
        newly_trained: Callable[[Manifest], Mapping[str, int | None]],
        committed: Callable[[Collection[str]], Mapping[str, bool | None]],
        missed: Callable[[int], bool | None] = lambda modified_ms: False,
    ) -> None:
        """`committed` answers for those files that a log governs, with None for one that it knows to be no data.

        `missed` says whether the stream has passed an untrained file by, or None if it cannot be known.
        """
        self._folder = folder
        self._accepts = accepts
        self._newly_trained = newly_trained
        self._committed = committed
        self._missed = missed
        self._uncommitted: set[str] = set()
        self._trained: dict[str, int | None] = {}
        self._first_seen: dict[str, float] = {}
        self._ignored: dict[str, str] = {}

    def measure(self, head: Manifest) -> Lag:
        self._trained.update(self._newly_trained(head))
        now = time.time()
        waiting, ignored = {}, {}
        files, deferred = self._folder.walk(), set(head.position.deferred)
        for name, info in files.items():
            if name in deferred:
                waiting[name] = info
            elif name in self._trained:
                if self._trained[name] not in (None, info.modified_ms):
                    ignored[name] = "changed"
            elif self._accepts(name):
                if missed := self._missed(info.modified_ms):
                    ignored[name] = "missed"
                elif missed is not None:
                    waiting[name] = info
        uncommitted = set()
        for name, committed in self._committed([*waiting, *ignored]).items():
            if not committed or ignored.get(name) == "changed":  # it may have been listed while it was written
                ignored.pop(name, None)
                waiting.pop(name, None)
            if committed is False and now - files[name].modified_ms / 1000 > _SLOW_COMMIT_SECONDS:
                uncommitted.add(name)
        for name in sorted(uncommitted - self._uncommitted)[:_NAMED_AT_ONCE]:
            log.warning(_UNCOMMITTED, f"{self._folder.uri}/{name}")
        self._uncommitted = uncommitted
        self._report(ignored)
        # A date in the future would hide the wait, so a file is at least as old as our first sight of it.
        self._first_seen = {name: self._first_seen.get(name, now) for name in waiting}
        arrivals = (min(info.modified_ms / 1000, self._first_seen[name]) for name, info in waiting.items())
        return Lag(min(arrivals, default=None), len(waiting), sum(info.size for info in waiting.values()))

    def require_source(self) -> None:
        pass

    def ignored_files(self) -> dict[str, int]:
        return dict.fromkeys(_WARNINGS, 0) | Counter(self._ignored.values())

    def close(self) -> None:
        pass

    def _report(self, ignored: dict[str, str]) -> None:
        new = sorted(name for name in ignored if name not in self._ignored)
        for name in new[:_NAMED_AT_ONCE]:
            log.warning(_WARNINGS[ignored[name]], f"{self._folder.uri}/{name}")
        if len(new) > _NAMED_AT_ONCE:
            log.warning("%d more files will not be read as they are now.", len(new) - _NAMED_AT_ONCE)
        self._ignored = ignored
