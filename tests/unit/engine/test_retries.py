import pytest

from streamfit import CheckpointError, ClusterError, ConfigError, InputError, ModelError, Superseded
from streamfit.config.settings import ClusterSettings
from streamfit.engine.policies.retries import Retries
from streamfit.protocol.errors import Diverged, SourceError


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_pauses_double_up_to_a_minute_and_start_again_after_a_success():
    retries = Retries(ClusterSettings(), Clock())

    pauses = [retries.pause_after(ClusterError()) for _ in range(9)]
    retries.succeeded()

    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert retries.pause_after(OSError()) == 0.5


def test_the_budget_is_for_a_window_of_time():
    clock = Clock()
    retries = Retries(ClusterSettings(max_retries=2, retry_window="1h"), clock)
    for _ in range(100):
        clock.now += 1801
        retries.pause_after(OSError("safe mode"))
        retries.succeeded()

    with pytest.raises(CheckpointError, match=r"safe mode\nGave up after 2 retries within 60m \(`max_retries`\)"):
        retries.pause_after(OSError("safe mode"))


@pytest.mark.parametrize("minutes", [10, 120])
def test_failures_in_a_row_end_the_run_however_long_each_attempt_takes(minutes):
    clock = Clock()
    retries = Retries(ClusterSettings(), clock)
    for _ in range(20):
        retries.pause_after(ClusterError("stalled"))
        clock.now += 60 * minutes

    with pytest.raises(ClusterError, match=r"stalled\nGave up after 20 retries in a row \(`max_retries`\)"):
        retries.pause_after(ClusterError("stalled"))


def test_an_idle_stream_may_fail_once_a_day_but_not_after_every_start():
    def fail_every(seconds):
        for _ in range(100):
            clock.now += seconds
            retries.forget_if_quiet()
            retries.pause_after(SourceError("no broker"))

    clock = Clock()
    retries = Retries(ClusterSettings(), clock)
    fail_every(86400)

    with pytest.raises(SourceError, match="in a row"):
        fail_every(600)


@pytest.mark.parametrize("error", [ConfigError(), InputError(), Superseded(), Diverged(), KeyError()], ids=repr)
def test_what_a_retry_cannot_cure_is_raised_at_once(error):
    with pytest.raises(type(error)):
        Retries(ClusterSettings()).pause_after(error)


def test_a_models_error_gets_one_more_try():
    retries = Retries(ClusterSettings())
    retries.pause_after(ModelError("once"))

    with pytest.raises(ModelError, match="twice"):
        retries.pause_after(ModelError("twice"))
