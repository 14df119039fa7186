"""A lag reading does not outlive its age limit."""

import queue

from streamfit.observability import monitor
from streamfit.observability.collector import StateCollector
from streamfit.observability.lag import Lag
from streamfit.observability.monitor import AgeLimit, Monitor
from streamfit.observability.state import ServiceState
from tests.support import wait_until


class HangingProbe:
    """Each measurement waits for the test to give its answer, as a client that is cut off waits for its server."""

    interval = 0.0

    def __init__(self):
        self.answers = queue.Queue()

    def measure(self, head):
        return self.answers.get(timeout=60)

    def ignored_files(self):
        return {}

    def close(self):
        pass


def test_lag_is_absent_while_a_measurement_hangs_and_returns_with_its_answer(monkeypatch, caplog):
    state, probe = ServiceState(None), HangingProbe()
    monkeypatch.setattr(monitor, "SHORTEST_LIMIT_SECONDS", 0.05)
    probe.answers.put(Lag(None, 0, 0))
    watching = Monitor(probe, state)
    watching.start()

    wait_until(lambda: probe.answers.empty() and state.source_reachable is False, 10)
    values = {family.name: family.samples[0].value for family in StateCollector(state).collect()}
    assert values["streamfit_source_reachable"] == 0
    assert [name for name in values if "feed_lag" in name] == []
    assert "has not answered" in caplog.text

    monkeypatch.setattr(monitor, "SHORTEST_LIMIT_SECONDS", 60)
    probe.answers.put(Lag(1.0, 14, 140))
    wait_until(lambda: state.source_reachable)
    assert state.lag.files == 14
    for _ in range(2):
        probe.answers.put(Lag(None, 0, 0))
    watching.stop(timeout=60)


def limit_after(*durations):
    limit = AgeLimit()
    for seconds in durations:
        limit.record(seconds)
    return limit.seconds


def test_listings_that_are_always_slow_get_more_time():
    assert limit_after(40) == 120
    assert limit_after(40, 50, 1, 45) == 135


def test_one_outage_does_not_delay_the_notice_of_the_next():
    assert limit_after(0.1, 0.1, 120) == limit_after() == 15
