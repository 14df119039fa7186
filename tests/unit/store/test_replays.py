"""Replays, on a real store and range log. The batches are only accounted for."""

import pytest

from streamfit import ConfigError, InputError
from streamfit.engine.accounts import replayed
from streamfit.protocol.ranges import RANGE_LOG, BackfillProgress, Position
from streamfit.sources.exclusions import without_excluded
from streamfit.sources.files.batch import input_file
from streamfit.sources.replays import Rollback, replay
from streamfit.store import repairs
from streamfit.store.manifest import Rows
from streamfit.store.ranges import RangeLog
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.local import LocalFolder
from tests.unit.store.support import model_at, settings, writer_of


class Job:
    """Each file is named by a letter and has ten rows. The model is the letters that it has learned."""

    def __init__(self, root, folder):
        self.root, self.store, self.folder = root, Store(root), LocalFolder(folder)
        writer = writer_of(root)
        (log := RangeLog(self.store, 0)).open(writer.token, Position(), (), 0)
        for batch, name in enumerate("abcde"):
            self.folder.create(name, b"x")
            files = (input_file(name, self.folder.info(name)),)
            log.append(Position(stream_id=RANGE_LOG, source=self.folder.uri, batch=batch, files=files))
        self.train()

    def train(self, most=9):
        writer = writer_of(self.root, keep=99)
        for logged in RangeLog(self.store, 0).peek(writer.head.position.next_batch)[:most]:
            head, position = writer.head, without_excluded(logged, writer.head.exclusions)
            names = "".join(each.name for each in position.files)
            update = {"kind": "batch", "position": position, "rows": head.rows + Rows(trained=10 * len(names))}
            writer.commit(
                replayed(head, head.model_copy(update=update)), {"model": model_at(self.root) + names.encode()}
            )
        return model_at(self.root).decode(), writer.head.rows

    def replay(self, to, *exclude, **keywords):
        return replay(
            self.store, settings(keep=99), Rollback(to, True, exclude, **keywords), None, lambda _: self.folder
        )


@pytest.fixture
def job(root, tmp_path):
    return Job(root, tmp_path / "drops")


def test_a_second_replay_in_the_middle_of_one_keeps_its_exclusions_and_its_ledger(job):
    counters = job.store.head().counters()
    job.replay(2, "d")
    assert job.train(1) == ("abc", Rows(trained=30))

    job.replay(1, "b")

    assert job.train() == ("ace", Rows(trained=30, skipped=20))
    assert job.store.head().counters() == counters
    job.replay(1, forget_exclusions=True)
    assert job.train() == ("abcde", Rows(trained=50))


@pytest.mark.parametrize("batches", [1, 9])
def test_a_rollback_to_the_commit_before_a_replay_undoes_it_and_trains_nothing_twice(job, batches):
    job.replay(1, "c")
    job.train(batches)

    head = repairs.roll_back(job.store, settings(keep=99), 5)

    assert (head.replay, head.exclusions) == (None, ())
    assert job.train() == ("abcde", Rows(trained=50))


def test_a_replay_trains_what_a_rollback_had_skipped(job):
    repairs.roll_back(job.store, settings(keep=99), 2)
    job.replay(2)

    assert job.train() == ("abcde", Rows(trained=50))


def test_a_replay_that_cannot_be_made_changes_nothing_and_fences_no_driver(job):
    writer = writer_of(job.root)
    with pytest.raises(ConfigError, match="has already learned some"):
        job.replay(3, "3..4")
    (log := RangeLog(job.store, 0)).open(writer.token, writer.head.position, (), 0)
    log.summarise(3, lambda _: [])
    with pytest.raises(InputError, match=r"no longer on record.*to try: 3, 4, 5"):
        job.replay(2)

    writer.require_newest()
    assert job.store.head() == writer.head


def test_the_range_log_keeps_its_start_while_a_commit_from_a_backfill_is_kept(root):
    writer, log = writer_of(root, keep=2), RangeLog(Store(root), 0)
    log.open(writer.token, Position(), (), 0)
    for batch in range(3):
        left = BackfillProgress(files_left=1, bytes_left=1, bytes_done=1) if batch < 2 else None
        log.append(position := Position(batch=batch, backfill=left, end={}))
        writer.commit(writer.head.model_copy(update={"position": position}), {"model": b""})

    log.open(writer.token, position, (), 3)

    assert [each.batch for each in log.peek(0)] == [0, 1, 2]
