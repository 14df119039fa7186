"""Measures lag on a thread of its own, so that it keeps rising while training is stuck."""

from __future__ import annotations

import logging
import threading
import time

from streamfit.driver.feeds.contract import Gauge
from streamfit.driver.state import ServiceState
from streamfit.errors import StreamfitError

log = logging.getLogger("streamfit")
_BUSY_AT_MOST = 0.1
"""Of the time, which spaces out the listings of a huge directory."""


class Monitor(threading.Thread):
    def __init__(self, gauge: Gauge, state: ServiceState) -> None:
        super().__init__(name="streamfit-lag", daemon=True)
        self.failure: StreamfitError | None = None
        self._gauge = gauge
        self._state = state
        self._wake = threading.Event()
        self._stopping = False
        self._next_allowed = 0.0
        state.observers.append(lambda _: self._wake.set())

    def run(self) -> None:
        try:
            while not self.failure:
                last = self._stopping
                self._measure()
                if last:
                    break
                self._wake.wait(self._gauge.interval)
                while not self._stopping and time.monotonic() < self._next_allowed:
                    time.sleep(0.01)
                self._wake.clear()
        finally:
            self._gauge.close()

    def stop(self, timeout: float) -> None:
        """Measures once more, which also mirrors the last commit."""
        self._stopping = True
        self._wake.set()
        self.join(timeout)

    def _measure(self) -> None:
        state = self._state
        started = time.monotonic()
        try:
            state.lag = self._gauge.measure(state.head)
        except StreamfitError as error:
            self.failure = error
        except Exception as error:
            if state.source_reachable is not False:
                log.warning("Lag cannot be measured now: %s", error)
            state.lag, state.source_reachable = None, False
        else:
            state.source_reachable = True
            state.ignored_files = self._gauge.ignored_files()
            self._next_allowed = started + min((time.monotonic() - started) / _BUSY_AT_MOST, 30)
