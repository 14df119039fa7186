"""Opens a run, watches over it, and ends it in order."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from streamfit.cluster.halt import Halt, Halted
from streamfit.config.code import Code
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import Settings
from streamfit.engine.destinations import open_publishing, require_usable_root
from streamfit.engine.microbatch import MicroBatches
from streamfit.engine.publisher import Publisher
from streamfit.engine.takeover import Takeover, announce_source, answer_pings
from streamfit.engine.workers import Workers
from streamfit.observability.monitor import Monitor
from streamfit.observability.state import ServiceState
from streamfit.protocol.errors import CheckpointError, ClusterError, ConfigError, FeedTimeout, StreamfitError
from streamfit.sources.choice import Attachment, choose_feed
from streamfit.store import signals
from streamfit.store.manifest import DamagedCommit
from streamfit.store.reader import Store
from streamfit.store.repairs import explain_damage
from streamfit.store.writer import Writer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

GRACE_SECONDS = 15.0
"""How long a stop waits for the batch in hand. Past that it is left for the next run."""
_TICK_SECONDS = 0.1
_STORE_POLL_SECONDS = 2.0
_PICK_UP_SECONDS = 60.0
_SHORTEST_COMMIT_DEADLINE = 300.0
"""Beyond the Hadoop client's own timeouts, after which a commit can be tried again."""


class Service:
    def __init__(
        self, spark: SparkSession, builder: Code, settings: Settings, store: Store, state: ServiceState
    ) -> None:
        self._spark = spark
        self._builder = builder
        self._settings = settings
        self._store = store
        self._state = state
        self.halt = Halt()
        self.workers = Workers(spark.sparkContext, builder, settings, store, self.halt)
        self.ended = threading.Event()
        self.failure: BaseException | None = None
        self._monitor: Monitor | None = None
        self._publisher: Publisher | None = None
        self._chores: dict[str, threading.Thread] = {}
        self._next_store_poll = 0.0
        self._catching_up = threading.Lock()
        state.live_workers = lambda: self.workers.live

    def open(self, attached: Attachment, metrics_address: str) -> None:
        try:
            self._open(attached, metrics_address)
        except BaseException as error:
            self.workers.stop()
            self._state.phase = "stopped"
            self.ended.set()
            if isinstance(error, DamagedCommit):
                raise ConfigError(explain_damage(self._store, error)) from None
            if isinstance(error, OSError):
                raise CheckpointError(str(error)) from None
            if not isinstance(error, Halted):
                raise

    def _open(self, attached: Attachment, metrics_address: str) -> None:
        """The epoch comes last, so that a faulty second launch leaves a running service alone."""
        require_usable_root(self._store.root)
        head, parts = self._store.latest()
        self._state.head = head
        self.feed = choose_feed(self._spark, attached, self._store.root, head.position.generation)
        self.feed.check(head)
        with Takeover(self._store, self.halt) as takeover:
            takeover.require_same_source(self.feed.source)
            versions, holdout = open_publishing(self._spark, self._settings.publish, attached)
            self.workers.restore(head, parts)
            takeover.require_fit(self._spark, attached, self._settings, self.workers, head)
        self._writer = Writer(self._store, self._settings.checkpoint)
        try:
            if self._writer.head.position.generation != head.position.generation:
                raise StreamfitError("The model adopted a new stream while this run was starting. Start it again.")
            self._state.head = self._writer.head
            self.feed.prepare(self._writer.head)
            announce_source(self._store, self._writer.epoch, self.feed.source)
            signals.announce_address(self._store, self._writer.epoch, metrics_address)
            self._batches = MicroBatches(
                self._spark.sparkContext, self._settings, self.workers, self._writer, self._state, self.halt
            )
            if versions:
                score = partial(self._batches.score, holdout) if holdout else None
                self._publisher = Publisher(
                    versions, self._writer, self._builder, self._settings, self._state, self.halt, score
                )
                self._publisher.make_up_for_rollback()
            self._state.phase = "waiting"
            self._state.last_data = self._state.inspected = time.monotonic()
            self.feed.start(self._batches.offer)
        except BaseException:
            signals.mark_ended(self._store, self._writer.epoch)
            raise
        if self.feed.gauge:
            self._monitor = Monitor(self.feed.gauge, self._state)
            self._monitor.start()
        threading.Thread(target=self._watch, name="streamfit-service", daemon=True).start()

    def _watch(self) -> None:
        """Calls nothing that could block, as a frozen JVM would hold it for ever."""
        limit, silent = self._settings.cluster.stall_timeout, 0.0
        self._chore("inspect", self._keep_inspecting)
        while not self.halt.asked.wait(_TICK_SECONDS):
            # Counted in ticks, so that a pause of this process is not blamed on the JVM.
            silent = silent + _TICK_SECONDS if time.monotonic() - self._state.inspected > 1 else 0
            if silent > limit:
                self.halt.forced.set()
                self._fail(ClusterError(f"Spark's JVM has not answered for {spell_duration(limit)} (`stall_timeout`)."))
        self._close()

    def _keep_inspecting(self) -> None:
        while not self.halt.asked.is_set():
            self._state.inspected = time.monotonic()
            try:
                self._inspect()
            except Exception:
                if not self.halt.asked.is_set():  # or it has only met the closing
                    raise
            self.halt.asked.wait(_TICK_SECONDS)

    def _inspect(self) -> None:
        """Never blocks on the store or the cluster: whatever might is a chore, on another thread."""
        if failure := self._batches.failure or (self._monitor and self._monitor.failure):
            raise failure
        self._require_spark()
        self._require_store_answers()
        if time.monotonic() > self._next_store_poll:
            self._next_store_poll = time.monotonic() + _STORE_POLL_SECONDS
            self._chore("signals", self._read_signals)
            if self._state.head.position.deferred:
                self._chore("catch-up", self._catch_up)
        if self._publisher and self._publisher.is_due():
            self._chore("publish", self._publisher.publish)
        if self._batches.busy.locked() or self._is_doing("restart"):
            return
        try:
            if self.feed.has_ended():
                self._chore("finish", self._finish)
                return
        except (StreamfitError, OSError) as error:
            if not self._batches.failure:
                self._chore("restart", lambda failed=error: self._restart_feed(failed))  # type: ignore[misc]
            return
        if self.workers.live < self._settings.cluster.workers:
            self._chore("heal", self._batches.heal)
        self._require_data()

    def _require_spark(self) -> None:
        try:
            jsc = self._spark.sparkContext._jsc
            stopped = jsc is None or jsc.sc().isStopped()
        except Exception:
            stopped = True
        if stopped:
            self.halt.forced.set()
            raise ClusterError("Spark has stopped. Everything up to the last commit is safe.")

    def _require_store_answers(self) -> None:
        since = self._batches.waiting_for_store_since
        limit = max(self._settings.cluster.stall_timeout, _SHORTEST_COMMIT_DEADLINE)
        if since is not None and time.monotonic() - since > limit:
            self.halt.forced.set()
            raise CheckpointError(
                f"A commit to {self._store.root.uri} has taken over {spell_duration(limit)} (`stall_timeout`)."
            )

    def _require_data(self) -> None:
        if (timeout := self._settings.cluster.feed_timeout) is None:
            return
        lag = self._state.lag
        may_be_waiting = lag.pending if lag else self._monitor is not None
        allowance = self.feed.trigger + _PICK_UP_SECONDS if may_be_waiting else 0
        if time.monotonic() - self._state.last_data > timeout + allowance:
            why = ", and the source cannot be reached" if self._state.source_reachable is False else ""
            raise FeedTimeout(
                f"No data came for {spell_duration(timeout)} (`feed_timeout`){why}. Everything before is committed."
            )

    def _read_signals(self) -> None:
        with suppress(OSError):  # a batch will find out, and retry
            self._writer.require_newest()
            answer_pings(self._store, self._writer.epoch)
            if signals.stop_is_requested(self._store, self._writer.epoch):
                self.halt.asked.set()

    def _catch_up(self) -> None:
        with self._catching_up:
            try:
                offer = self.feed.catch_up(self._state.head)
            except OSError:  # lag shows it, and the next look may succeed
                return
            if offer:
                self._batches.offer(offer)

    def _finish(self) -> None:
        """Ends a run whose stream has ended."""
        self._catch_up()
        self.halt.asked.set()

    def _restart_feed(self, error: Exception) -> None:
        while True:
            with suppress(OSError):
                self._writer.require_newest()  # two drivers collide in Spark's log first
            self._batches.pause_after(error)
            try:
                self.feed.start(self._batches.offer)
            except (ClusterError, OSError) as again:
                error = again
            else:
                self._state.phase = "waiting"
                return

    def _is_doing(self, name: str) -> bool:
        return name in self._chores and self._chores[name].is_alive()

    def _chore(self, name: str, action: Callable[[], None]) -> None:
        def run() -> None:
            try:
                action()
            except Exception as error:
                self._fail(error)

        if not self._is_doing(name):
            self._chores[name] = threading.Thread(target=run, name=f"streamfit-{name}", daemon=True)
            self._chores[name].start()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Halted):
            self.failure = self.failure or error
        self.halt.asked.set()

    def _publish_last(self, publisher: Publisher) -> None:
        """It waits its turn behind one that is under way."""
        self._chore("last", publisher.publish)
        deadline = time.monotonic() + self._settings.cluster.stall_timeout
        while self._is_doing("last") and time.monotonic() < deadline and not self.halt.forced.wait(0.02):
            pass

    def _close(self) -> None:
        """Each step has a deadline, as any of them may be waiting for a JVM or a store that has frozen."""
        deadline = time.monotonic() + GRACE_SECONDS
        while self._batches.busy.locked() and time.monotonic() < deadline and not self.halt.forced.wait(0.02):
            pass
        self.failure = self.failure or self._batches.failure
        self._state.phase = "stopping"
        if self._publisher and isinstance(self.failure, FeedTimeout | None):
            if self._batches.busy.locked() and not self._is_doing("publish"):
                self.workers.interrupt()  # the batch has had its time
            self._publish_last(self._publisher)
        self.halt.forced.set()
        self.workers.interrupt()
        _within(10, self.feed.stop)
        self.workers.interrupt()  # a start that was under way may have finished since
        if self._monitor:
            self._monitor.stop(timeout=10)
            self.failure = self.failure or self._monitor.failure
        _within(5, lambda: signals.mark_ended(self._store, self._writer.epoch))
        self._state.phase = "stopped"
        self.ended.set()


def _within(seconds: float, action: Callable[[], None]) -> None:
    thread = threading.Thread(target=action, name="streamfit-close", daemon=True)
    thread.start()
    thread.join(seconds)
