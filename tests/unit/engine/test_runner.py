"""The runner's threads, with the real transitions and effects that do nothing."""

import queue
import threading
from functools import partial

import pytest

from streamfit.cluster.halt import Halted
from streamfit.config.settings import ClusterSettings
from streamfit.engine import events as e
from streamfit.engine.runner import Runner
from streamfit.engine.state import State
from streamfit.protocol.errors import SourceError
from streamfit.sources.batch import PendingBatch
from streamfit.store.manifest import NOTHING

PATIENCE = 30
ANSWERS = {
    e.Validate: e.Validated(),
    e.Launch: e.Launched(),
    e.Fence: e.Fenced(NOTHING, ()),
    e.Restore: e.Restored(),
    e.Close: e.Closed(),
}


class Run:
    """Its stream ends with whatever is put into `stream`."""

    def __init__(self, **instead):
        self.instead = instead
        self.performed = []
        self.stream = queue.SimpleQueue()
        self.is_streaming = threading.Event()
        self.runner = Runner(State(ClusterSettings()), self.perform, instead.get("observe", lambda state: None))
        self.runner.start()

    def perform(self, effect):
        self.performed.append(name := type(effect).__name__)
        if name in self.instead:
            return self.instead[name](self)
        if isinstance(effect, e.RunSource):
            self.runner.post(e.SourceStarted())
            self.is_streaming.set()
            if isinstance(outcome := self.stream.get(timeout=PATIENCE), Exception):
                raise outcome
            return outcome
        if isinstance(effect, e.Interrupt):
            self.stream.put(Halted())
        return ANSWERS.get(type(effect))

    def failure(self):
        assert self.runner.ended.wait(PATIENCE)
        return self.runner.state.failure


def fail(_):
    raise RuntimeError("a fault of ours")


def test_a_timer_starts_the_retry_when_no_event_comes():
    run = Run()

    run.stream.put(SourceError("unreachable"))
    run.stream.put(e.SourceEnded())

    assert run.failure() is None
    assert [name for name in run.performed if name in ("RunSource", "ReportRetry")] == [
        "RunSource",
        "ReportRetry",
        "RunSource",
    ]


def test_a_caller_is_released_when_the_run_ends_and_so_is_one_that_comes_later():
    run = Run(Plan=fail)  # nothing here answers a Reply
    assert run.is_streaming.wait(PATIENCE)

    for _ in range(2):
        with pytest.raises(Halted):
            run.runner.ask(partial(e.Submitted, PendingBatch(lambda head: None)))

    assert str(run.failure()) == "a fault of ours"


@pytest.mark.parametrize("place", ["ReportRetry", "observe"])
def test_a_fault_on_the_engines_own_thread_fails_the_run_and_closes_it(place):
    run = Run(**{place: fail})

    run.stream.put(SourceError("unreachable"))

    assert str(run.failure()) == "a fault of ours"
    assert run.performed.count("Close") == 1


def test_an_event_that_the_transitions_cannot_take_fails_the_run_and_closes_it():
    run = Run()

    run.runner.post(e.Committed(NOTHING))

    assert isinstance(run.failure(), KeyError)
    assert run.performed.count("Close") == 1
