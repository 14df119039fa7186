"""Runs the engine: one thread owns the state and takes events from one queue, and effects run on their lanes."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from streamfit.cluster.halt import Halted
from streamfit.engine.events import Effect, Event, Failed, Lane, StopAsked, Timer
from streamfit.engine.state import Mode, State
from streamfit.engine.transitions import step

T = TypeVar("T")
_LONGEST_WAIT = 60.0


class Runner:
    """Feeds events to `step`, and hands its effects to `perform`. `observe` is shown each new state."""

    def __init__(
        self, state: State, perform: Callable[[Effect], Event | None], observe: Callable[[State], None]
    ) -> None:
        self.state = state
        self.ended = threading.Event()
        self._perform = perform
        self._observe = observe
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lanes: dict[Lane, queue.SimpleQueue[Effect | None]] = {lane: queue.SimpleQueue() for lane in Lane}

    def start(self) -> None:
        for lane in Lane:
            threading.Thread(target=self._serve, args=(lane,), name=f"streamfit-{lane.name}", daemon=True).start()
        self.post(Timer())
        threading.Thread(target=self._run, name="streamfit-engine", daemon=True).start()

    def post(self, event: Event) -> None:
        """May be called from any thread, and from a signal handler."""
        self._events.put(event)

    def ask(self, request: Callable[[Future[T]], Event]) -> T:
        """Posts an event that carries a reply, and waits for that. Raises Halted if the run ends first."""
        reply: Future[T] = Future()
        self.post(request(reply))
        while not reply.done():
            if self.ended.is_set():
                raise Halted
            wait([reply], 0.5)
        return reply.result()

    def _run(self) -> None:
        now = time.monotonic()
        try:
            while self.state.mode is not Mode.STOPPED:
                try:
                    patience = self.state.next_timer(now) - time.monotonic()
                    event = self._events.get(timeout=min(max(patience, 0), _LONGEST_WAIT))
                except queue.Empty:
                    event = Timer()
                self._step(event, now := time.monotonic())
        finally:
            self.ended.set()
            for lane in self._lanes.values():
                lane.put(None)

    def _step(self, event: Event, now: float) -> None:
        try:
            self.state, effects = step(self.state, event, now)
        except Exception as error:  # a fault of ours must end the run, and not hang it
            self.state, effects = step(self.state, StopAsked(error, is_forced=True), now)
        for effect in effects:
            if effect.lane:
                self._lanes[effect.lane].put(effect)
            else:
                self._call(self._perform, effect)
        self._call(self._observe, self.state)

    def _call(self, action: Callable[[T], object], argument: T) -> None:
        """Runs an action on the engine's thread, which must outlive a failure in order to close the run."""
        try:
            action(argument)
        except Exception as error:
            if self.state.mode is not Mode.CLOSING:
                self.post(StopAsked(error, is_forced=True))

    def _serve(self, lane: Lane) -> None:
        for effect in iter(self._lanes[lane].get, None):
            try:
                event = self._perform(effect)
                assert event is not None
            except BaseException as error:
                event = Failed(lane, error)
            self.post(event)
