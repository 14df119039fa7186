"""The join against an offline one, over random streams, batch sizes and interleavings."""

from collections import Counter
from random import Random

import pytest

from streamfit.join import join as joining
from streamfit.join import parts
from tests.offline_join import closing_streams, in_pieces, offline_join, random_streams
from tests.unit.join.support import Joining

WINDOW, TOLERANCE, EVENTS = 10_000, 500, 200


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(joining, "ROUND_BYTES", 2000)
    monkeypatch.setattr(parts, "_MERGED_AT_ONCE", 3)


def interleaved(join, random, events, labels):
    """Either stream may be far ahead, and the labels' source may be out of reach or have more to read."""
    events, labels = (in_pieces(random, each, random.choice([10, 40, 500])) for each in (events, labels))
    pace = random.choice([0.1, 0.5, 0.9])
    while events or labels:
        new = events.pop(0) if events and (not labels or random.random() < pace) else ()
        heard = labels.pop(0) if labels and (not new or random.random() < 0.5) else ()
        reachable = bool(heard) or random.random() < 0.8
        join.batch(new, heard, random.random() < 0.3, random.random() < 0.3, reachable)
    join.batch(*closing_streams(WINDOW, EVENTS))


def job(folder, **keys):
    return Joining(folder, window=WINDOW / 1000, tolerance=TOLERANCE / 1000, **keys)


@pytest.mark.parametrize("seed", range(24))
def test_labels_and_counts_are_those_of_an_offline_join_however_the_streams_interleave(seed, tmp_path):
    random, default = Random(seed), [0, None][seed % 2]
    events, labels = random_streams(random, EVENTS, WINDOW, TOLERANCE, values=(1, 2, 3))
    wanted = offline_join(events, labels, WINDOW, TOLERANCE, default)
    live, at_once = (job(tmp_path / name, default=default) for name in "ab")

    interleaved(live, random, events, labels)
    at_once.batch(events, labels)
    at_once.batch(*closing_streams(WINDOW, EVENTS))

    assert sorted(live.learned) == sorted(live.closed) == sorted(wanted.items())
    assert (live.fates["trained"], live.fates["skipped"], live.waiting) == (len(wanted), EVENTS - len(wanted), 3)
    counted = ("read", "matched", "duplicate", "late", "unmatched", "waiting", "events")
    assert [live.status()[key] for key in counted] == [at_once.status()[key] for key in counted]
    first = {(each.key, each.time) for each in labels if any(_is_first(each, event, labels) for event in events)}
    assert (live.status()["matched"], live.status()["waiting"]) == (len(first), 3)


def _is_first(label, event, labels):
    def fits(each):
        return each.key == event.key and -TOLERANCE <= each.time - event.time <= WINDOW

    return fits(label) and not any(fits(each) and each.time < label.time for each in labels)


@pytest.mark.parametrize("seed", range(12))
def test_with_a_wait_each_late_positive_is_one_negative_and_one_correction(seed, tmp_path):
    random, wait = Random(seed), [0, 2000][seed % 2]
    events, labels = random_streams(random, EVENTS, WINDOW, TOLERANCE)
    early, whole = (offline_join(events, labels, age, TOLERANCE, 0) for age in (wait, WINDOW))
    join = job(tmp_path, default=0, wait=wait / 1000)

    interleaved(join, random, events, labels)
    later = [each._replace(time=each.time + 1 + each.id) for each in closing_streams(WINDOW, EVENTS + 3, 1000)[0]]
    join.batch(later)
    join.batch(
        idle=(10**6, 10**6), labels=[each._replace(time=later[-1].time) for each in closing_streams(WINDOW, 0)[1]]
    )

    late = [(id_, 1) for id_ in whole if whole[id_] > early[id_]]
    assert Counter(each for each in join.learned if each[0] < EVENTS) == Counter([*early.items(), *late])
    assert sorted(each for each in join.closed if each[0] < EVENTS) == sorted(whole.items())
    assert (join.status()["events"]["corrected"], join.status()["corrections_waiting"]) == (len(late), 0)
    assert (join.fates["trained"], join.waiting) == (EVENTS + 1003, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_backlog_in_any_order_gives_the_same_labels(seed, tmp_path):
    random, join = Random(seed), job(tmp_path, default=0)
    events, labels = random_streams(random, EVENTS, WINDOW, TOLERANCE)
    wanted = offline_join(events, labels, WINDOW, TOLERANCE, 0)

    for piece in in_pieces(random, random.sample(labels, len(labels)), 50):
        join.batch(labels=piece, events_left=True, labels_left=True)
    for piece in in_pieces(random, random.sample(events, len(events)), 50):
        join.batch(piece, events_left=True)
    join.batch(*closing_streams(WINDOW, EVENTS))

    assert sorted(join.learned) == sorted(wanted.items())
