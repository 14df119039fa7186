import time

import pytest

from streamfit.observability.collector import StateCollector
from streamfit.observability.lag import Lag
from streamfit.observability.state import BatchDone, ServiceState
from streamfit.store import repairs
from streamfit.store.manifest import Manifest, Rows
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.local import LocalFolder
from tests.unit.store.support import settings, train, writer_of


def samples(collector):
    return {(each.name, *each.labels.values()): each.value for family in collector.collect() for each in family.samples}


@pytest.mark.parametrize("phase", ["starting", "stopped"])
def test_what_is_unknown_is_absent_rather_than_zero(phase):
    names = {name for name, *_ in samples(StateCollector(ServiceState(None, phase)))}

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

    state.committed(head, [BatchDone(head, 1.0, {"train": 0.25}, None)])

    found = samples(collector)
    assert [found["streamfit_rows_total", outcome] for outcome in ("trained", "rejected", "skipped")] == [7, 0, 1]
    assert (found["streamfit_loss",], found["streamfit_model_metric", 'a"uc']) == (0.5, 0.75)
    assert found["streamfit_phase_seconds_sum", "train"] == 0.25


def test_no_rollback_moves_a_counter_while_the_ledger_follows_each(tmp_path):
    def counters():
        found = samples(StateCollector(ServiceState(None, "waiting", store.head())))
        return {key: value for key, value in found.items() if key[0].endswith("_total")}

    store = Store(root := LocalFolder(tmp_path))
    for _ in range(3):
        train(writer_of(root, keep=9))

    for target, trained in ((1, 10), (3, 30), (2, 20)):
        before = counters()
        assert repairs.roll_back(store, settings(keep=9), target).rows.trained == trained
        assert counters() == before
        train(writer_of(root, keep=9))

    assert (counters()["streamfit_rows_total", "trained"], counters()["streamfit_steps_total",]) == (60, 6)


def test_the_state_is_recovering_as_soon_as_a_node_is_lost_and_until_a_stop():
    state = ServiceState(None, "training", workers=2, live_workers=lambda: 1)
    assert samples(StateCollector(state))["streamfit_state", "recovering"] == 1

    state.phase = "stopped"
    assert state.reported_phase == "stopped"
