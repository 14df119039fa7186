"""Measures lag on a thread of its own, so that it keeps rising while training is stuck."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from streamfit.config.quantities import spell_duration
from streamfit.observability.lag import LagProbe
from streamfit.observability.state import Feed, ServiceState
from streamfit.protocol.errors import StreamfitError

log = logging.getLogger("streamfit")
_BUSY_AT_MOST = 0.1
"""Of the time, which spaces out the listings of a huge directory."""
SHORTEST_LIMIT_SECONDS = 15.0
_LIMIT_FACTOR = 3
_RECENT_MEASUREMENTS = 8


class AgeLimit:
    """How long a measurement may run before the last reading expires. It grows for a source that is always slow."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=_RECENT_MEASUREMENTS)

    def record(self, seconds: float) -> None:
        self._durations.append(seconds)

    @property
    def seconds(self) -> float:
        # The second longest, as the longest may have waited out an outage.
        usual = min(sorted(self._durations)[-2:], default=0)
        return max(SHORTEST_LIMIT_SECONDS, _LIMIT_FACTOR * usual)


class Monitor(threading.Thread):
    """Keeps the state's lag current, or else absent."""

    def __init__(self, probe: LagProbe, state: ServiceState, labels: Feed | None = None) -> None:
        super().__init__(name="streamfit-lag", daemon=True)
        self.failure: StreamfitError | None = None
        self._probe = probe
        self._state, self._feed, self._title = state, labels or state, labels.title if labels else "Lag"
        self._wake = threading.Event()
        self._stopping = False
        self._next_allowed = 0.0
        self._limit = AgeLimit()
        state.observers.append(lambda _: self._wake.set())

    def run(self) -> None:
        try:
            while not self.failure:
                last = self._stopping
                self._measure()
                if last:
                    break
                self._wake.wait(self._probe.interval)
                while not self._stopping and time.monotonic() < self._next_allowed:
                    time.sleep(0.01)
                self._wake.clear()
        finally:
            self._probe.close()

    def stop(self, timeout: float) -> None:
        """Measures once more, which also mirrors the last commit."""
        self._stopping = True
        self._wake.set()
        self.join(timeout)

    def _measure(self) -> None:
        state = self._feed
        started = time.monotonic()
        try:
            with self._expiring():
                lag = self._probe.measure(self._state.head.position)
        except StreamfitError as error:
            self.failure = error
        except Exception as error:
            self._drop_reading(str(error))
        else:
            seconds = time.monotonic() - started
            self._limit.record(seconds)
            state.lag, state.source_reachable = lag, True
            state.ignored_files = self._probe.ignored_files()
            self._next_allowed = started + min(seconds / _BUSY_AT_MOST, 30)

    @contextmanager
    def _expiring(self) -> Iterator[None]:
        """Drops the last reading if the block outlasts the age limit. Hadoop's client can hang for minutes."""
        limit = self._limit.seconds
        timer = threading.Timer(limit, self._drop_reading, [f"the source has not answered for {spell_duration(limit)}"])
        timer.name, timer.daemon = "streamfit-lag-limit", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()  # or it could drop the new reading

    def _drop_reading(self, reason: str) -> None:
        state = self._feed
        if state.source_reachable is not False:
            log.warning("%s cannot be measured now: %s", self._title, reason)
        state.lag, state.source_reachable = None, False
