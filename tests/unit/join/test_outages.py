"""Labels that lag, stop or are lost must make no negatives."""

import pytest

from tests.offline_join import START, Event, Label
from tests.unit.join.support import IDLE, SECOND, Joining, clicks, events

DAY = 86_400


@pytest.fixture
def join(tmp_path):
    return Joining(tmp_path, window=100, tolerance=1, default=0)


@pytest.mark.parametrize("outage", [{"reachable": False}, {"labels_left": True, "labels": clicks(500, 600)}, {}])
def test_no_window_closes_while_labels_are_out_of_reach_unread_or_silent(join, outage):
    join.batch(events(0, 100), clicks(0, 100))

    join.batch(events(100, 600), **outage)
    join.batch(idle=IDLE, **outage | {"labels": ()})

    assert [id_ for id_, _ in join.learned] == [0, 1]
    assert join.status()["silent"] == (not outage)
    assert join.state.labels["y"].overdue_ms == 494 * SECOND
    join.batch(labels=clicks(100, 600))
    assert join.learned == [(each, 1 - each % 2) for each in range(496)]
    assert not join.status()["silent"]


def test_a_job_that_has_never_had_a_label_makes_no_negative(join):
    join.batch(events(0, 10))

    assert join.batch(idle=IDLE) == []
    assert join.status()["silent"]


@pytest.mark.parametrize(("way", "trained", "silenced"), [("skip", 2, 494), ("default", 496, 0)])
def test_on_silence_lets_the_events_go_on(join, way, trained, silenced):
    join.batch(events(0, 600), clicks(0, 100))
    join.change(on_silence=way)

    assert join.batch(reachable=False) == []
    join.batch()

    assert (join.fates["trained"], join.fates["skipped"]) == (trained, silenced)
    assert join.status()["events"]["silenced"] == silenced


@pytest.mark.parametrize("wait", [None, 10])
@pytest.mark.parametrize("lost", [range(1, 1500), range(300, 1500)], ids=["start", "middle"])
def test_events_whose_labels_were_never_written_are_skipped_in_a_backlog_as_in_a_live_run(lost, wait, tmp_path):
    labels = [each for each in clicks(2, 2000, delay=0) if int(each.key) not in lost]
    labels += [Label("1490", START + 1520 * SECOND)]
    live, backlog = (Joining(tmp_path / name, window=100, tolerance=1, default=0, wait=wait) for name in "ab")

    backlog.batch(labels=labels, events_left=True)
    for first in range(0, 2000, 25):
        live.batch(events(first, first + 25), [each for each in labels if (each.time - START) // 25_000 * 25 == first])
        backlog.batch(events(first, first + 25), events_left=first < 1975)

    harmed = range(max(lost.start - 3 - (wait or 100), 0), 1500)
    heard = [each for each in range(1, 1893) if each not in harmed]
    assert [each for each in live.learned if 0 < each[0] < 1893] == [(each, 1 - each % 2) for each in heard]
    assert live.learned == backlog.learned
    assert live.closed == backlog.closed
    assert live.status()["events"]["silenced"] == 1500 - max(lost.start - 103, 0)
    for first in range(2000, 4000, 200):
        live.batch(events(first, first + 200), clicks(first, first + 200))
    assert live.state.labels["y"].silences.spans == live.state.labels["y"].silences.skipped == ()


def test_a_gap_is_no_silence_if_labels_are_rare_or_the_events_paused_too(tmp_path):
    rare, paused = (Joining(tmp_path / name, window=100, tolerance=1, default=0) for name in "ab")

    rare.batch(events(0, 20_000), clicks(500, 20_000, every=500))
    paused.batch([*events(0, 500), *events(5000, 5500)], [*clicks(0, 500), *clicks(5000, 5500)])

    assert (rare.fates["trained"], paused.fates["trained"]) == (19_404, 896)
    assert rare.fates["skipped"] == paused.fates["skipped"] == 0


def test_a_gap_must_be_far_wider_than_the_normal_ones_so_far(join):
    gaps = [range(4, 150), range(1000, 1400), range(2000, 3000), range(4000, 8000)]

    join.batch(events(0, 9000), [each for each in clicks(0, 9000, 0) if not any(int(each.key) in gap for gap in gaps)])

    assert {*range(8893)} - {id_ for id_, _ in join.learned} == {*range(3897, 8000)}


def test_a_silence_is_found_among_labels_that_share_their_times(join):
    labels = [each._replace(time=START + (int(each.key) // 20 + 1) * 20 * SECOND) for each in clicks(0, 1000)]

    join.batch(events(0, 1000), labels[:100] + labels[250:])

    assert [each for each in join.learned if each[1] != 1 - each[0] % 2] == []
    assert join.fates["skipped"] == 421


def test_labels_that_were_held_back_fill_a_silence_even_after_newer_ones(tmp_path):
    join = Joining(tmp_path, window=1000, tolerance=1, default=0, max_silence=100)
    join.batch(events(0, 700), [*clicks(0, 300), *clicks(600, 700)])
    assert join.state.labels["y"].silences.spans == ((START + 303 * SECOND, START + 605 * SECOND),)

    join.batch(events(700, 2000), [*clicks(300, 600), *clicks(700, 2000)])

    assert join.learned == [(each, 1 - each % 2) for each in range(996)]


def test_a_silence_is_found_in_a_backlog_whose_files_are_out_of_order(join):
    join.batch(labels=[*clicks(0, 500), *clicks(1000, 2000)], events_left=True)

    for first, past in ((0, 500), (1000, 2000), (500, 1000)):
        join.batch(events(first, past), events_left=past != 1000)

    assert [each for each in join.learned if each[1] != 1 - each[0] % 2] == []
    assert join.fates["skipped"] == 500


def test_a_short_silence_costs_only_the_events_that_are_near_it(tmp_path):
    join = Joining(tmp_path, window=5000, tolerance=1, default=0, max_silence=60)

    join.batch(events(0, 9000), [*clicks(0, 3000, delay=0), *clicks(3098, 9000, delay=0)])

    assert {id_ for id_, _ in join.learned} == {*range(2098), *range(3098, 3996)}


def test_events_that_were_skipped_are_not_corrected_when_their_labels_come_after_all(tmp_path):
    join = Joining(tmp_path, window=10_000, wait=10, tolerance=1, default=0, max_silence=100, on_silence="skip")
    join.batch(events(0, 500), clicks(0, 500))
    join.batch(events(500, 1000))

    join.batch(events(1000, 2000), clicks(500, 2000))

    assert join.learned == [(each, 1 - each % 2) for each in (*range(492), *range(986, 1986))]
    assert (join.fates["skipped"], join.status()["corrections_waiting"]) == (494, 0)


@pytest.mark.parametrize(("keys", "days"), [({}, 11), ({"max_silence": "1h"}, 0), ({"max_silence": "never"}, 12)])
def test_a_gap_that_comes_every_day_is_no_silence_unless_the_job_says_so(keys, days, tmp_path):
    join = Joining(tmp_path, window="7d", default=0, **keys)

    for day in range(20):
        own = [Event(day * 480 + n, f"{day}-{n}", START + (day * DAY + 180 * n + 1) * SECOND) for n in range(480)]
        join.batch(own, [Label(each.key, START + (day + 1) * DAY * SECOND) for each in own[::5]])

    assert len({id_ // 480 for id_, _ in join.learned} - {0}) == days
