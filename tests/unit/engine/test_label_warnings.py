import pytest

from streamfit.engine.policies.label_warnings import label_warnings
from tests.offline_join import Event
from tests.unit.join.support import Joining, clicks, events


@pytest.mark.parametrize(
    ("new_events", "labels", "warning"),
    [
        (events(300, 600), [], "no label 'y' has come for 4.9m of the events' time, so events wait"),
        (events(300, 900), clicks(600, 900), "the events from 2023-11-14T22:16:41+00:00 until then are skipped"),
        (events(300, 1500), [each._replace(key="?") for each in clicks(300, 1500)], "labels 'y' have found no event"),
        ([*events(300, 600), Event(9, "9", 0)], clicks(300, 600), "are skipped: 1 so far"),
    ],
)
def test_a_warning_names_what_has_gone_wrong_and_comes_once(new_events, labels, warning, tmp_path):
    def warnings(*batch):
        before = join.state.labels["y"]
        join.batch(*batch)
        return list(label_warnings(join.sources[0], before, join.state.labels["y"]))

    join = Joining(tmp_path, window=100, tolerance=1, default=0)
    join.batch(events(-500, 50), clicks(-500, 50))
    join.batch(events(50, 300), clicks(50, 300))

    (found,) = warnings(new_events, labels)

    assert warning in found
    assert warnings() == []
