"""Decides whether a failure is tried again, and after how long."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from streamfit.config.quantities import spell_duration
from streamfit.config.settings import ClusterSettings
from streamfit.protocol.errors import (
    CheckpointError,
    ClusterError,
    ModelError,
    SourceError,
    StreamfitError,
    transient_domain,
)

_MODEL_TRIES = 2
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0


class Retries:
    """Allows `max_retries` within a window of time, and as many in a row however long each attempt takes."""

    def __init__(self, settings: ClusterSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._clock = clock
        self._times: deque[float] = deque()
        self.succeeded()

    def succeeded(self) -> None:
        self._in_a_row = 0
        self._model_failures = 0

    def forget_if_quiet(self) -> None:
        """For a stream's failure, which no success follows while it is idle. A whole window without one ends a row."""
        if not self._times or self._times[-1] <= self._clock() - self._settings.retry_window:
            self.succeeded()

    def pause_after(self, error: Exception) -> float:
        """Raises the error that ends the service, if this one is not to be tried again."""
        cause = transient_domain(error)
        self._model_failures += cause == "model"
        if cause is None or self._model_failures >= _MODEL_TRIES:
            raise error
        now = self._clock()
        while self._times and self._times[0] <= now - self._settings.retry_window:
            self._times.popleft()
        if len(self._times) >= self._settings.max_retries:
            raise self._exhausted(error, cause, f"within {spell_duration(self._settings.retry_window)}") from None
        if self._in_a_row >= self._settings.max_retries:
            raise self._exhausted(error, cause, "in a row") from None
        self._in_a_row += 1
        self._times.append(now)
        return min(_FIRST_PAUSE * 2 ** min(self._in_a_row - 1, 16), _LONGEST_PAUSE)

    def _exhausted(self, error: Exception, cause: str, span: str) -> StreamfitError:
        kind = {"storage": CheckpointError, "model": ModelError, "source": SourceError}.get(cause, ClusterError)
        return kind(f"{error}\nGave up after {self._settings.max_retries} retries {span} (`max_retries`).")
