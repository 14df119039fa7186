import time

from streamfit.checkpoints.manifest import Manifest, Rows
from streamfit.driver.state import BatchDone, Lag, ServiceState
from streamfit.metrics.collector import StateCollector


def samples(collector):
    return {(each.name, *each.labels.values()): each.value for family in collector.collect() for each in family.samples}


def test_what_is_unknown_is_absent_rather_than_zero():
    names = {name for name, *_ in samples(StateCollector(ServiceState(None)))}

    assert "streamfit_state" in names
    assert not [name for name in names if "lag" in name or "rows" in name or "commit" in name or "loss" in name]


def test_lag_rises_between_measurements():
    collector = StateCollector(ServiceState(None, lag=Lag(time.time() - 100, files=2, bytes=30)))

    first, second = samples(collector), samples(collector)

    assert 100 <= first["streamfit_feed_lag_seconds",] < second["streamfit_feed_lag_seconds",]
    assert (first["streamfit_feed_lag_files",], first["streamfit_feed_lag_bytes",]) == (2, 30)


def test_a_commit_shows_in_counters_scores_and_phases():
    state = ServiceState(86400, phase="waiting")
    collector = StateCollector(state)
    head = Manifest(sequence=1, time=time.time(), rows=Rows(trained=7, skipped=1), scores={"loss": 0.5, 'a"uc': 0.75})

    state.batch_done(BatchDone(head, 1.0, {"train": 0.25}, None))

    found = samples(collector)
    assert [found["streamfit_rows_total", outcome] for outcome in ("trained", "rejected", "skipped")] == [7, 0, 1]
    assert (found["streamfit_loss",], found["streamfit_model_metric", 'a"uc']) == (0.5, 0.75)
    assert found["streamfit_phase_seconds_sum", "train"] == 0.25
