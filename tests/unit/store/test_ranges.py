"""The range log on a local folder, with lost replies, crashes and a second writer between any two operations."""

import itertools
from contextlib import suppress
from functools import partial

import pytest

from streamfit.protocol.errors import ConfigError, Superseded
from streamfit.protocol.ranges import InputFile, Position
from streamfit.store import ranges
from streamfit.store.ranges import RangeLog
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.local import LocalFolder
from tests.unit.store.support import Watched, fail, train, writer_of

SOURCE = "file:/drops"


class Killed(BaseException):
    pass


def die():
    raise Killed


@pytest.fixture(autouse=True)
def small_packs(monkeypatch):
    monkeypatch.setattr(ranges, "PACKED_BATCHES", 3)


def files(batch, writer="a", source=SOURCE):
    return Position(source=source, batch=batch, files=(InputFile(name=f"{writer}{batch}", size=1, modified_ms=0),))


def offsets(batch):
    return Position(source=SOURCE, batch=batch, start=batch, end=batch + 1)


def opened(root, since=0, source=SOURCE):
    """Starts a run as a driver does, and returns its writer, its log, and the ranges that it finds."""
    writer, log = writer_of(root, keep=2), RangeLog(Store(root), 0)
    return writer, log, log.open(writer.token, writer.head.position, source, since)


def logged(root, positions, commits=0):
    writer, log, _ = opened(root)
    for position in positions:
        log.append(position)
    for _ in range(commits):
        train(writer)
    return writer, log


def segments(root):
    return [tuple(map(int, name.removesuffix(".jsonl").split("-"))) for name in sorted(root.names("ranges/0"))]


def segment_name(batch):
    return f"ranges/0/{batch:012}-{batch:012}.jsonl"


def folders(root):
    """Yields a new folder, a view of it, and a count of operations, until a hook after so many is no longer reached."""
    for skip in itertools.count():
        folder = LocalFolder(root.local_path(str(skip)))
        yield folder, (watched := Watched(folder)), skip
        if watched.pending:
            assert skip > 3
            return


def test_the_next_run_finds_the_ranges_from_the_batch_that_it_asks_for(root):
    logged(root, map(files, range(3)))

    assert RangeLog(Store(root), 0).peek(1) == opened(root, since=1)[2] == [files(1), files(2)]
    assert opened(root)[2] == [files(0), files(1), files(2)]
    assert RangeLog(Store(root), 1).peek(0) == []


@pytest.mark.parametrize("reply_is_lost", [True, False])
def test_a_range_that_is_appended_again_is_logged_once(root, reply_is_lost):
    _, log = logged(watched := Watched(root), [files(0)])
    if reply_is_lost:
        watched.after("publish", "staged/", fail)
    with suppress(OSError):
        log.append(files(1))

    log.append(files(1))
    log.append(files(2))
    log.tidy(files(2))

    assert not watched.pending
    assert (segments(root), root.names("staged")) == ([(0, 2)], [])
    assert opened(root)[2] == [files(0), files(1), files(2)]


def test_a_logged_range_is_never_replaced_by_another(root):
    _, log = logged(root, [files(0)])

    with pytest.raises(FileExistsError):
        log.append(files(0, "b"))

    assert log.peek(0) == [files(0)]


@pytest.mark.parametrize("appends", [0, 2])
def test_wherever_a_writer_is_overtaken_the_log_is_as_the_newest_writer_knows_it(root, appends):
    known = []

    def overtake(folder):
        _, log, known[:] = opened(folder)
        for _ in range(appends):
            known.append(files(len(known), "new"))
            log.append(known[-1])

    for folder, watched, skip in folders(root):
        logged(folder, [files(0), files(1)])
        watched.before("any", "", partial(overtake, folder), skip)
        with suppress(Superseded):
            writer, log, found = opened(watched)
            for _ in range(3):
                log.append(position := files(len(found), "old"))
                found.append(position)
                log.tidy(position)
            writer.require_newest()  # as it is, if the other came before its claim
            known[:] = found

        assert opened(folder)[2] == known


@pytest.mark.parametrize("kind", [files, offsets])
def test_wherever_tidying_is_cut_short_every_range_that_a_kept_commit_needs_is_left(root, kind):
    for folder, watched, skip in folders(root):
        _, log = logged(watched, map(kind, range(8)), commits=6)
        log.tidy(kind(2))
        watched.before("any", "", die, skip)
        with suppress(Killed):
            log.tidy(kind(5))

        since = 0 if kind is files else Store(folder).history()[0].position.next_batch
        assert opened(folder, since)[2] == list(map(kind, range(since, 8)))


def test_committed_ranges_are_packed_and_only_offsets_expire(root):
    for kind, left in ((files, [(0, 2), (3, 5), (6, 6)]), (offsets, [(3, 5), (6, 6)])):
        _, log = logged(folder := LocalFolder(root.local_path(kind.__name__)), map(kind, range(7)), commits=6)
        log.tidy(kind(1))
        assert len(segments(folder)) == 7

        log.tidy(kind(5))
        log.tidy(kind(5))

        assert segments(folder) == left


def test_offsets_expire_at_a_start_since_runs_may_be_too_short_to_pack_them(root):
    logged(root, map(offsets, range(7)), commits=6)

    *_, backlog = opened(root, since=6)

    assert (backlog, segments(root)) == ([offsets(6)], [(5, 5), (6, 6)])


@pytest.mark.parametrize("operation", ["create", "publish", "delete"])
def test_a_failure_to_tidy_fails_no_commit_and_is_made_up_for(root, operation, caplog):
    _, log = logged(watched := Watched(root), map(files, range(6)), commits=6)
    watched.before(operation, "", fail)

    for _ in range(3):
        log.tidy(files(5))

    assert "could not be tidied" in caplog.text
    assert segments(root) == [(0, 2), (3, 5)]


def test_ranges_beyond_a_gap_are_dropped_so_that_their_numbers_can_be_used_again(root):
    logged(root, map(files, range(4)), commits=1)
    root.delete(segment_name(2))
    assert [RangeLog(Store(root), 0).reaches(batch) for batch in range(4)] == [True, True, False, False]

    _, log, found = opened(root)
    log.append(files(2, "b"))

    assert found == [files(0), files(1)]
    assert log.peek(0) == [*found, files(2, "b")]


def test_one_range_may_stand_for_all_the_batches_before_it(root):
    _, log = logged(root, [])

    log.append(files(4), first=0)
    log.append(files(5))

    assert log.reaches(5)
    assert opened(root)[2] == [files(4), files(5)]


@pytest.mark.parametrize("damage", [b"", b'{"batch": 1', b"\xff\x00", b"[]\n", b'{"batch": 7}\n'])
def test_a_damaged_segment_is_named_and_nothing_is_deleted(root, damage):
    logged(root, map(files, range(3)))
    root.delete(segment_name(1))
    root.create(segment_name(1), damage)

    with pytest.raises(ConfigError, match=f"{segment_name(1)} is damaged"):
        opened(root)

    assert len(segments(root)) == 3


def test_a_packed_segment_that_has_lost_a_line_is_damaged(root):
    _, log = logged(root, map(files, range(3)), commits=3)
    log.tidy(files(2))
    first, _, last = root.read(name := f"ranges/0/{root.names('ranges/0')[0]}").splitlines(keepends=True)
    root.delete(name)
    root.create(name, first + last)

    with pytest.raises(ConfigError, match="is damaged"):
        opened(root)


@pytest.mark.parametrize(("commits", "left"), [(0, []), (1, [files(0), files(1)])])
def test_a_corrected_source_drops_the_log_only_before_the_first_commit(root, commits, left):
    logged(root, [files(0), files(1)], commits)

    assert opened(root, source="file:/corrected")[2] == left
    assert len(segments(root)) == len(left)
