"""The probes, and what the status page shows."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from functools import partial
from importlib.resources import files
from typing import Any

from streamfit.observability.server import Reply, Routes
from streamfit.observability.state import BatchDone, ServiceState

_SAMPLE_SECONDS = 2.0
_SAMPLES = 450
_LISTED = 8
_SILENT_SECONDS = 120
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}


class StatusPage:
    """Samples on a thread of its own, so that a page opened late has the last quarter of an hour."""

    def __init__(self, state: ServiceState, checkpoint: str, workers: int) -> None:
        self._state = state
        self._facts = {"checkpoint": checkpoint, "workers": workers}
        self._samples: deque[dict[str, Any]] = deque(maxlen=_SAMPLES)
        self._commits: deque[dict[str, Any]] = deque(maxlen=_LISTED)
        self._rejects: list[dict[str, Any]] = []
        self._rows = 0
        self._closed = threading.Event()
        state.observers.append(self._observe)
        threading.Thread(target=self._keep_sampling, name="streamfit-page", daemon=True).start()

    def routes(self) -> Routes:
        pages = {path: partial(_file, *file) for path, file in _FILES.items()}
        return {"/healthz": self._health, "/readyz": self._readiness, "/status.json": self._status, **pages}

    def close(self) -> None:
        self._closed.set()

    def _health(self) -> Reply:
        """Fails only where a restart would help. Recovering does not count, as the driver is dealing with that."""
        phase = self._state.reported_phase
        stuck = phase not in ("starting", "stopping") and time.monotonic() - self._state.inspected > _SILENT_SECONDS
        return _verdict(not stuck and phase != "stopped", "stuck" if stuck else phase)

    def _readiness(self) -> Reply:
        phase, live = self._state.reported_phase, self._state.live_workers()
        ready = phase in ("waiting", "training") and live == self._facts["workers"]
        return _verdict(ready, f"{phase}, with {live} of {self._facts['workers']} workers")

    def _status(self) -> Reply:
        state = self._state
        status = self._facts | state.head.status()
        status |= {"now": time.time(), "state": state.reported_phase, "live_workers": state.live_workers()}
        status |= {"lag": state.lag and state.lag.seconds, "version": (state.published or {}).get("version")}
        status["seconds_left"] = state.seconds_left
        status |= {"samples": list(self._samples), "commits": list(self._commits), "rejects": self._rejects}
        return Reply(json.dumps(status).encode(), "application/json")

    def _observe(self, done: BatchDone) -> None:
        head = done.manifest
        self._rows += head.batch_rows.read
        commit = {"commit": head.sequence, "time": head.time, "seconds": done.seconds, **head.batch_rows.model_dump()}
        self._commits.appendleft(commit | {"scores": head.scores if head.batch_rows.trained else {}})
        rejects = [
            {"commit": head.sequence, "cause": each.cause, "count": each.count}
            | {"origin": each.origin[:500], "reason": each.reason[:500], "record": each.record[:500]}
            for each in done.causes
        ] + self._rejects
        # A common cause never pushes out the last example of a rare one.
        newest = {each["cause"]: index for index, each in reversed(list(enumerate(rejects)))}.values()
        self._rejects = [each for index, each in enumerate(rejects) if index < _LISTED or index in newest]

    def _keep_sampling(self) -> None:
        rows, since = 0, time.monotonic()
        while not self._closed.wait(_SAMPLE_SECONDS):
            state, now, seen = self._state, time.monotonic(), self._rows
            sample = {
                "time": time.time(),
                "lag": state.lag and state.lag.seconds,
                "rate": (seen - rows) / (now - since),
            }
            head = state.head
            others = {
                name: each.recent_scores for name, each in head.accounts.items() if each.model and head.challengers
            }
            self._samples.append(sample | {"scores": head.recent_scores, "models": others})
            rows, since = seen, now


def _file(name: str, kind: str) -> Reply:
    return Reply((files("streamfit.observability") / "page" / name).read_bytes(), f"{kind}; charset=utf-8")


def _verdict(good: bool, text: str) -> Reply:
    return Reply(f"{text}\n".encode(), status=200 if good else 503)
