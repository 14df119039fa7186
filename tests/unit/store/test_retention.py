import itertools
import time

import pytest

from streamfit.config.settings import CheckpointSettings
from streamfit.store import repairs, retention
from streamfit.store.manifest import Manifest, Part
from streamfit.store.reader import Store, commit_name
from tests.unit.store.support import Watched, assert_tidy, fail, model_at, settings, train, writer_of

HOUR, DAY = 3600, 86400


def file_count(root):
    return sum(path.is_file() for path in root.local_path("").rglob("*"))


@pytest.mark.parametrize(("keep", "expected"), [(1, [6, 7]), (2, [6, 7]), (4, [4, 5, 6, 7])])
def test_the_newest_states_are_kept_and_never_fewer_than_two(root, keep, expected):
    writer = writer_of(root, keep=keep)
    for _ in range(7):
        train(writer)

    assert Store(root).sequences() == expected
    assert len(root.names("parts")) == 2 * len(expected)


def test_batches_from_before_the_first_step_leave_only_the_head(root):
    writer = writer_of(root)
    for _ in range(4):
        train(writer, rows=0)

    assert (Store(root).sequences(), root.names("parts")) == ([4], [])


def test_the_first_commits_of_recent_hours_and_days_are_kept_across_restarts(root, monkeypatch):
    for moment in range(0, 3 * DAY + 5 * HOUR, HOUR // 2):
        monkeypatch.setattr(time, "time", lambda moment=moment: moment)
        if moment % (7 * HOUR) == 0:
            writer = writer_of(root, keep=2, keep_hourly=3, keep_daily=2)
        train(writer)

    assert [commit.time / HOUR for commit in Store(root).history()] == [48, 72, 74, 75, 76, 76.5]
    assert_tidy(root)


def test_after_a_rollback_the_restored_state_outlives_the_undone_ones(root):
    writer = writer_of(root, keep=3)
    for mark in (b"a", b"b", b"c"):
        train(writer, mark)
    repairs.roll_back(store := Store(root), settings(keep=3), 1)
    writer = writer_of(root, keep=3)
    for mark in (b"d", b"e"):
        train(writer, mark)

    assert [b"".join(store.parts(commit)["model"]) for commit in store.history()] == [b"a", b"a", b"ad", b"ade"]
    assert_tidy(root)


def test_files_and_the_cost_of_a_commit_stay_bounded_over_thousands_of_commits_and_many_restarts(root):
    watched, files, costs = Watched(root), [], []
    for _ in range(40):
        writer = writer_of(watched, keep=3, keep_rejects=10)
        for number in range(50):
            watched.calls.clear()
            train(writer, b"", rows=number % 5 and 10, rejects=["bad"])
        files.append(file_count(root))
        costs.append(watched.counts())

    assert writer.head.sequence == 2000
    assert set(files) == {3 + 6 + 10 + 2}  # commits, parts, rejects, and the epoch
    assert costs == 40 * [{"create": 4, "names": 2, "publish": 1, "delete": 4}]


def test_restarts_that_never_commit_leave_no_more_files_than_one(root):
    train(writer_of(root))
    counts = set()
    for _ in range(10):
        writer_of(root)  # as for a run that finds no data
        (watched := Watched(root)).before("publish", "", fail)
        with pytest.raises(OSError, match="No space"):
            train(writer_of(watched), rejects=["bad"])
        counts.add(file_count(root))

    assert len(counts) == 1


def test_opening_a_root_whose_commits_were_moved_away_deletes_no_part(root):
    train(writer_of(root))
    root.local_path("commits").rename(root.local_path("aside"))

    writer_of(root)

    root.local_path("aside").rename(root.local_path("commits"))
    assert model_at(root) == b"x"


@pytest.mark.parametrize("folder", ["commits/", "parts/", "rejects/"])
def test_a_failure_to_clear_away_keeps_the_commit_and_is_made_up_for(root, folder, caplog):
    writer = writer_of(watched := Watched(root), keep=2, keep_rejects=2)
    watched.before("delete", folder, fail)
    for _ in range(4):
        train(writer, rejects=["bad"])

    assert "will be tried again: No space" in caplog.text
    assert (Store(root).sequences(), len(root.names("rejects"))) == ([3, 4], 2)
    assert_tidy(root)


def test_an_old_manifest_that_is_damaged_is_reported_and_cleared_away(root, caplog):
    writer = writer_of(root)
    for _ in range(2):
        train(writer)
    root.local_path(commit_name(1)).write_text("{")

    train(writer_of(root))

    assert "Commit 1 cannot be read" in caplog.text
    assert Store(root).sequences() == [2, 3]
    assert_tidy(root)


def test_files_that_are_not_the_stores_are_left_alone(root):
    foreign = [f"{folder}/notes.txt" for folder in ("commits", "parts", "staged", "rejects", "epochs")]
    for name in foreign:
        root.create(name, b"")
    writer = writer_of(root, keep=2)
    for _ in range(3):
        train(writer)

    assert all(root.info(name) for name in foreign)


@pytest.mark.parametrize("commits", [30, 1000, 20_000])
def test_by_default_older_commits_thin_out_over_the_jobs_whole_life_at_a_bounded_cost(commits, monkeypatch):
    monkeypatch.setattr(retention, "OLDEST_COMMITS", 5000)
    history = []
    for sequence in range(1, commits + 1):
        history.append(Manifest(sequence=sequence, parts={"model": Part(file=f"parts/{sequence}", size=1, sha256="")}))
        keep = retention.kept(history, CheckpointSettings(path="unused"))
        history = [each for each in history if each.sequence in keep]

    ages = sorted(commits - each.sequence for each in history)
    assert len(ages) == 5 + 8
    assert min(commits, 5000) / 5 < ages[-1] <= 5000
    assert max(older / newer for newer, older in itertools.pairwise(ages[4:])) < 6


def test_the_commit_before_a_migration_outlives_later_ones(root):
    writer = writer_of(root, keep=2)
    for _ in range(3):
        train(writer)
    repairs.commit_change(writer, writer.head, "migration", "")
    for _ in range(9):
        train(writer)

    assert Store(root).sequences() == [3, 12, 13]
    assert_tidy(root)
