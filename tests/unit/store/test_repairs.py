import pytest

from streamfit.protocol.errors import ConfigError, Superseded
from streamfit.store import repairs, signals
from streamfit.store.manifest import DamagedCommit, Rows
from streamfit.store.reader import Store, commit_name
from streamfit.store.waiting import JoinState, WaitingPart
from tests.unit.store.support import Watched, model_at, settings, train, writer_of


@pytest.fixture
def writer(root):
    """Commit 1 is empty. 2, 3 and 4 each train 10 rows and reject one."""
    writer = writer_of(root, keep=9)
    train(writer, rows=0)
    for mark in (b"a", b"b", b"c"):
        train(writer, mark, rejects=["bad"])
    return writer


def damage_of(store):
    with pytest.raises(DamagedCommit) as caught:
        store.latest()
    return repairs.explain_damage(store, caught.value)


def test_a_rollback_moves_rows_to_skipped_and_rolling_forward_moves_them_back(root, writer):
    back = repairs.roll_back(writer.store, settings(), 2)

    assert (back.kind, back.sequence, back.parent, back.steps, model_at(root)) == ("rollback", 5, 4, 1, b"a")
    assert (back.position, back.batches) == (writer.head.position, writer.head.batches)
    assert (back.rows, back.batch_rows, back.rejects) == (Rows(trained=10, rejected=3, skipped=20), Rows(), None)

    train(writer_of(root), b"d", rows=7)
    forward = repairs.roll_back(writer.store, settings(), 4)

    assert (forward.rows, model_at(root)) == (Rows(trained=30, rejected=3, skipped=7), b"abc")


def test_a_repair_fences_a_running_service_and_does_not_pass_for_one(writer):
    repairs.roll_back(writer.store, settings(), 2)

    assert signals.unended_epoch(writer.store) is None
    with pytest.raises(Superseded):
        train(writer)


@pytest.mark.parametrize(("target", "reason"), [(9, "not kept. These are: 2, 3, 4"), (2, "is missing")])
def test_a_rollback_that_is_refused_leaves_a_running_service_alone(root, writer, target, reason):
    root.delete(writer.store.manifest(2).parts["training"].file)

    with pytest.raises(ConfigError, match=reason):
        repairs.roll_back(writer.store, settings(), target)

    assert train(writer).sequence == 5


def test_damaged_waiting_events_need_a_replay_or_an_adoption(root, writer):
    lost = WaitingPart(file="waiting/5-1-a.arrow", size=1, sha256="", rows=1, first_ms=0, last_ms=0, layout="")
    writer.commit(writer.head.model_copy(update={"join": JoinState(parts=(lost,))}))

    assert "is missing. `streamfit rollback JOB --to 4 --replay` reads the waiting" in damage_of(writer.store)
    with pytest.raises(ConfigError, match=r"a rollback would keep them.*`streamfit adopt JOB`"):
        repairs.roll_back(writer.store, settings(), 4)
    assert repairs.adopt(writer.store, settings()) == writer.store.latest()


def test_with_no_model_there_is_nothing_to_adopt_or_to_go_back_to(root):
    with pytest.raises(ConfigError, match="no model to keep"):
        repairs.adopt(Store(root), settings())
    assert root.names() == []
    train(writer_of(root), rows=0)
    with pytest.raises(ConfigError, match="before the first step"):
        repairs.roll_back(Store(root), settings(), 1)


def test_adoption_spares_the_stream_of_a_run_that_starts_right_after_it(root, writer):
    root.create("spark/0/metadata", b"")
    (watched := Watched(root)).after("publish", "", lambda: root.create("spark/1/metadata", b""))

    repairs.adopt(Store(watched), settings())

    assert root.names("spark") == ["1"]


def test_damage_is_explained_with_the_loss_and_the_newest_sound_commit(root, writer):
    train(writer, rows=0)
    for sequence in (3, 4):
        root.delete(writer.store.manifest(sequence).parts["model"].file)

    text = damage_of(writer.store)

    assert "loses the 20 rows trained since, in the batches after 1 up to 4 of file:/drops" in text
    assert "rollback JOB --to 2`" in text

    root.delete(writer.store.manifest(2).parts["model"].file)
    assert "no earlier commit is sound" in damage_of(writer.store)


def test_the_way_on_from_a_damaged_head_manifest_works(root, writer):
    root.local_path(commit_name(4)).write_text("")
    assert "delete it: a job with a `[source]` of files or Kafka then trains its batches again" in damage_of(
        writer.store
    )

    root.delete(commit_name(4))
    repairs.adopt(writer.store, settings())

    assert model_at(root) == b"ab"
