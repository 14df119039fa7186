import numpy as np
import pyarrow as pa
import pytest

from streamfit.join.lookup import fingerprints, uniform
from tests.offline_join import START, Event, Label
from tests.unit.join.support import IDLE, SECOND, Joining, clicks, events

WINDOW = 100_000


@pytest.fixture
def join(tmp_path):
    return Joining(tmp_path, window=100, tolerance=1, default=0)


def test_positives_and_negatives_are_released_together_in_the_order_of_their_events(join):
    assert join.batch(events(0, 100), clicks(0, 100)) == []

    join.batch(events(100, 200), clicks(100, 200))

    assert join.learned == [(each, 1 - each % 2) for each in range(96)]
    assert (join.waiting, join.status()["mean_delay_seconds"], join.status()["match_rate"]) == (104, 5, 0.5)


def test_each_odd_label_has_its_rule_and_its_count(join):
    odd = [Label("1", START + 2 * SECOND, 2), Label("1", START + 2 * SECOND, 3), Label("1", START + 3 * SECOND, 4)]
    odd += [Label("3", START + 2500), Label("5", START + 3900), Label("7", START + 108 * SECOND), Label("none", START)]

    join.batch([*events(0, 300), Event(1000, "1", START + 1500)], [*odd, *clicks(290, 300, every=1)])

    assert {id_: value for id_, value in join.learned if value} == {1: 2, 1000: 2, 3: 1}
    counts = {key: join.status()[key] for key in ("matched", "duplicate", "late", "unmatched")}
    assert counts == {"matched": 3, "duplicate": 2, "late": 1, "unmatched": 2}  # the third is 290's
    assert join.status()["events"]["repeated_key"] == 1


def test_windows_close_in_a_quiet_spell_once_both_sources_have_been_idle_for_one(join):
    join.batch(events(0, 50), clicks(0, 50))

    assert join.batch(idle=(WINDOW, WINDOW)) == join.batch(idle=(IDLE[0], WINDOW)) == []
    join.change(close_when_idle=False)
    assert join.batch(idle=IDLE) == []
    join.change()
    assert len(join.batch(idle=IDLE)) == 50

    join.batch(events(50, 60), [Label("1", START + 60 * SECOND)])
    assert (join.waiting, join.status()["matched"], join.status()["late"]) == (10, 25, 1)


def test_wild_times_move_no_clock(join):
    far = START + 10**9
    wild = [Event(1000 + each, "wild", far) for each in range(10)]
    join.batch([*events(0, 30), wild[0], *events(30, 60), wild[1]], [*clicks(0, 60), Label("wild", far)])
    burst = [Label("wild", far + each) for each in range(1, 4)]

    join.batch([*events(60, 90), *wild[2:]], [*clicks(60, 90), *burst], now=START + 100 * SECOND)

    assert join.learned == []
    join.batch(events(90, 200), clicks(90, 200))
    assert join.learned == [(each, 1 - each % 2) for each in range(96)]


@pytest.mark.parametrize(
    ("now", "stale"), [(START + 500 * SECOND, ()), (START + 10**12, range(500, 505))], ids=["live", "history"]
)
def test_a_batch_of_nothing_but_wild_times_does_no_lasting_harm(join, now, stale):
    far = START + 10**10
    join.batch(events(0, 500), clicks(0, 500), now=now)

    early = join.batch([Event(9000 + each, "wild", far) for each in range(3)], [Label("wild", far)] * 3, now=now)
    join.batch(events(500, 1000), clicks(500, 1000), now=now + 500 * SECOND)

    assert (not early) == (now < far)
    assert join.learned[:890] == [(each, 1 - each % 2) for each in range(896) if each not in stale][:890]


def test_a_stream_whose_times_move_into_the_future_for_good_goes_on(join):
    for first in range(0, 600, 5):
        join.batch(events(first, first + 5), clicks(first, first + 5), now=START)

    assert join.learned == [(each, 1 - each % 2) for each in range(496)]


def test_one_label_moves_the_clock_neither_back_nor_past_labels_that_lag(join):
    join.batch(events(0, 500), clicks(0, 440, delay=60))

    join.batch(events(500, 503), [Label("old", START)])
    assert not join.status()["silent"]
    join.batch(events(503, 590), [Label("stray", START + 589 * SECOND)])
    join.batch(events(590, 700), clicks(440, 700, delay=60))

    assert join.learned == [(each, 1 - each % 2) for each in range(596)]


def test_an_event_that_comes_long_after_its_time_gets_its_label_or_is_skipped(join):
    join.batch([each for each in events(0, 100) if each.id != 10], clicks(0, 100))
    join.batch([each for each in events(100, 500) if each.id != 350], clicks(100, 500))

    rows = join.batch([*events(10, 11), *events(350, 351), *events(499, 500) * 3])

    assert (rows[0]["id"], rows[0]["y"]) == (350, 1)
    assert (join.fates["skipped"], join.status()["events"]["stale"]) == (1, 1)


def test_what_is_stored_is_bounded_by_the_window(join):
    sizes = []
    for first in range(0, 1500, 10):
        join.batch(events(first, first + 10), clicks(first, first + 10))
        sizes.append((sum(each.rows for each in join.state.files()), len(list(join.files.folder.glob("*/*")))))

    assert max(rows for rows, _ in sizes) < 700  # of 2,250
    assert max(files for _, files in sizes) < 30


def test_kept_negatives_are_weighted_to_stand_for_all_and_chosen_whatever_the_batches(tmp_path):
    whole, apart = (Joining(tmp_path / name, window=100, default=0, keep_negatives=0.25) for name in "ab")

    whole.batch(events(0, 8000), clicks(0, 8000, every=10))
    for first in range(0, 8000, 1000):
        apart.batch(events(first, first + 1000), clicks(first, first + 1000, every=10))

    assert whole.rows == apart.rows
    labels, weights = np.array([(row["y"], row["(weight of y)"]) for row in whole.rows]).T
    assert (set(weights[labels == 0]), set(weights[labels == 1])) == ({4}, {1})
    assert np.average(labels, weights=weights) == pytest.approx(0.1, rel=0.06)
    assert whole.fates["skipped"] == whole.status()["events"]["sampled_out"] > 5000
    assert len(whole.closed) == whole.fates.total()


def test_each_output_is_learned_at_its_own_window_and_an_event_counts_once(tmp_path):
    join = Joining(tmp_path, ["y", "z"], tolerance=0, y={"window": 10}, z={"path": "/z", "window": 100})

    rows = join.batch(events(0, 200), {"y": clicks(0, 200, every=2), "z": clicks(0, 200, delay=50, every=3)})

    for label, other, every, due in (("y", "z", 2, 187), ("z", "y", 3, 97)):
        own = [row for row in rows if row[f"(weight of {label})"]]
        assert [(row["id"], row[label], row[f"(weight of {other})"]) for row in own] == [
            (each, 1, 0) for each in range(0, due, every)
        ]
    with_either = sum(not (each % 2 and each % 3) for each in range(97))
    assert (join.fates["trained"], join.fates["skipped"], join.waiting) == (with_either, 97 - with_either, 103)


def test_late_positives_never_come_alone_or_in_one_run(tmp_path):
    join = Joining(tmp_path, window=10_000, wait=10, tolerance=1, default=0)
    join.batch(events(0, 2000), [*clicks(0, 2000, every=20), *clicks(2000, 2020, every=1)])
    night = [Label(str(each), START + 3000 * SECOND + each) for each in range(1, 2000, 10)]

    assert [row["id"] for row in join.batch(labels=night, idle=(IDLE[0], 0))] == list(range(1986, 2000))
    morning = join.batch(events(5000, 6000), clicks(5990, 6000, every=1))

    places = [place for place, row in enumerate(morning) if row["id"] < 2000]
    assert len(places) == 200
    assert np.diff(places).min() > 3
    assert morning[-1]["(late share of y)"] == pytest.approx(200 / 300, rel=0.02)


def late_and_early(count):
    return sorted([*clicks(0, count, delay=50, every=7), *clicks(0, count, every=11)], key=lambda each: each.time)


@pytest.mark.parametrize("keep_negatives", [1, 0.3])
def test_what_is_learned_from_a_backlog_owes_nothing_to_later_labels(tmp_path, keep_negatives):
    keys = {"window": 1000, "wait": 10, "tolerance": 1, "default": 0, "keep_negatives": keep_negatives}
    burst = [Label(str(each), START + 600 * SECOND) for each in range(100, 400, 5)]
    later = [Label(str(each), START + 2000 * SECOND) for each in range(1200, 1900)]
    learned = []
    for name, labels in (("plain", burst), ("more", [*burst, *later])):
        labels = sorted([*late_and_early(4000), *labels], key=lambda each: each.time)
        rows = Joining(tmp_path / name, **keys).batch(events(0, 4000), labels)
        learned.append(rows[: next(place for place, row in enumerate(rows) if row["id"] >= 1900)])

    assert learned[0] == learned[1]
    shares = [row["(late share of y)"] for row in learned[0] if not row["y"]]
    assert shares[0] == 0 < shares[-1]


def test_a_backlog_weighs_each_negative_as_a_live_run_does(tmp_path):
    keys = {"window": 1000, "wait": 10, "tolerance": 1, "default": 0}
    backlog, live = Joining(tmp_path / "backlog", **keys), Joining(tmp_path / "live", **keys)
    labels = late_and_early(4000)

    backlog.batch(events(0, 4000), labels)
    for first in range(0, 4000, 200):
        live.batch(
            events(first, first + 200), [each for each in labels if 0 <= (each.time - START) / SECOND - first < 200]
        )

    expected, found = (
        {row["id"]: row["(late share of y)"] for row in each.rows if not row["y"] and 1000 < row["id"] < 3900}
        for each in (live, backlog)
    )
    assert found == pytest.approx(expected, abs=0.005)
    assert found[3898] == pytest.approx(10 / 17, abs=0.01)


def test_a_label_that_comes_after_a_quiet_spell_has_ended_the_wait_is_a_correction(tmp_path):
    join = Joining(tmp_path, window=1000, wait=10, tolerance=1, default=0)
    join.batch(events(0, 20), clicks(0, 20))
    join.batch(idle=(20 * SECOND, 20 * SECOND))

    join.batch(events(100, 200), [Label("19", START + 21 * SECOND), *clicks(100, 200)])

    assert [value for id_, value in join.learned if id_ == 19] == [0, 1]


def test_a_label_that_the_model_cannot_take_rejects_its_event(join):
    join.batch(events(0, 200), [Label("3", START + 4 * SECOND, 7), *clicks(0, 200)])

    assert (join.fates["rejected"], join.fates["trained"]) == (1, 95)


def test_stored_keys_and_samples_never_change():
    keys = fingerprints([pa.array(["17", "17.0", "17.5", "a\0b", "a"]), pa.array(["é", "é", "é", "", "b"])])

    assert (keys[0] == keys[1], len(set(keys))) == (True, 4)
    assert (int(keys[0]), round(uniform(keys, np.full(5, START))[0], 6)) == (9883298793258807936, 0.646976)
