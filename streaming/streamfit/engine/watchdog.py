"""Watches what the engine is not told of: Spark's JVM, the nodes, and signals under the checkpoint root."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt, Halted
from streamfit.config.quantities import spell_duration
from streamfit.engine.events import Event, StopAsked
from streamfit.engine.takeover import answer_pings
from streamfit.observability.state import ServiceState
from streamfit.protocol.errors import ClusterError
from streamfit.store import signals
from streamfit.store.writer import Writer

if TYPE_CHECKING:
    from pyspark import SparkContext

_TICK_SECONDS = 0.1
_SIGNAL_SECONDS = 2.0
SPARK_HAS_STOPPED = "Spark has stopped. Everything up to the last commit is safe."


def has_stopped(context: SparkContext) -> bool:
    try:
        return context._jsc is None or context._jsc.sc().isStopped()
    except Exception:
        return True


class Watchdog:
    """Only posts events. Each check has a thread of its own, since a frozen JVM or store holds up whoever asks it."""

    def __init__(
        self, context: SparkContext, writer: Writer, status: ServiceState, halt: Halt, post: Callable[[Event], None]
    ) -> None:
        self._context = context
        self._writer = writer
        self._status = status
        self._halt = halt
        self._post = post
        self._silence = 0.0

    def start(self, inspect: Callable[[], Event], promote: Callable[[str], None], stall_timeout: float) -> None:
        self._status.inspected = time.monotonic()
        self._repeat("inspect", _TICK_SECONDS, lambda: self._ask_spark() or inspect())
        self._repeat("silence", _TICK_SECONDS, lambda: self._count_silence(stall_timeout))
        self._repeat("signals", _SIGNAL_SECONDS, self._read_signals)
        self._repeat("promotions", _SIGNAL_SECONDS, lambda: self._take_promotions(promote))

    def _repeat(self, name: str, seconds: float, check: Callable[[], Event | None]) -> None:
        def run() -> None:
            while not self._halt.asked.is_set():
                try:
                    event = check()
                except Exception as error:
                    event = StopAsked(error)
                if event and not self._halt.asked.is_set():  # or it may only have met the closing
                    self._post(event)
                self._halt.asked.wait(seconds)

        threading.Thread(target=run, name=f"streamfit-{name}", daemon=True).start()

    def _ask_spark(self) -> Event | None:
        if has_stopped(self._context):
            return StopAsked(ClusterError(SPARK_HAS_STOPPED), is_forced=True)
        self._status.inspected = time.monotonic()
        return None

    def _count_silence(self, limit: float) -> Event | None:
        """Counts in ticks, so that a pause of this process is not blamed on the JVM."""
        self._silence = self._silence + _TICK_SECONDS if time.monotonic() - self._status.inspected > 1 else 0
        if self._silence <= limit:
            return None
        error = ClusterError(f"Spark's JVM has not answered for {spell_duration(limit)} (`stall_timeout`).")
        return StopAsked(error, is_forced=True)

    def _take_promotions(self, promote: Callable[[str], None]) -> None:
        with suppress(OSError, Halted):
            for name in signals.take_promotion_requests(self._writer.store, self._writer.epoch):
                promote(name)

    def _read_signals(self) -> Event | None:
        writer = self._writer
        with suppress(OSError):  # the next write will find out, and retry
            writer.require_newest()
            answer_pings(writer.store, writer.epoch)
            if signals.stop_is_requested(writer.store, writer.epoch):
                return StopAsked()
        return None
