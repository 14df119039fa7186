"""A feed over a manager of one's own, as people unit-test their functions."""

import getpass
import pickle
from types import SimpleNamespace

import pytest

from streamfit.cluster.transport import verify
from streamfit.tfos import TFManager, TFNode
from streamfit.tfos.marker import EndPartition
from streamfit.tfos.messages import Collect, PutChunk
from streamfit.tfos.node.receiving import Receiver
from streamfit.tfos.tasks.chunks import chunks_of, count_rows, pieces_of


def manager_with(*items):
    manager = TFManager.start(b"key", ["input", "output"], "local")
    for item in items:
        manager.get_queue("input").put(item)
    return manager


def test_batches_come_in_order_and_the_last_is_short():
    feed = TFNode.DataFeed(manager_with(*range(10), None))

    assert (feed.next_batch(2), feed.next_batch(4), feed.done_feeding) == ([0, 1], [2, 3, 4, 5], False)
    assert (feed.next_batch(10), feed.should_stop()) == ([6, 7, 8, 9], True)
    assert feed.next_batch(1) == []


@pytest.mark.parametrize(("train_mode", "first"), [(True, [1, 2]), (False, [1])])
def test_the_end_of_a_partition_cuts_a_batch_only_outside_training(train_mode, first):
    assert TFNode.DataFeed(manager_with(1, EndPartition(), 2, None), train_mode).next_batch(5) == first


def test_mapped_columns_are_in_the_order_of_their_names_and_results_reach_the_output_queue():
    manager = manager_with((1, "x"), (2, "y"), None)
    feed = TFNode.DataFeed(manager, False, input_mapping={"word": "w", "number": "n"})

    assert feed.next_batch(5) == {"n": [1, 2], "w": ["x", "y"]}
    feed.batch_results("ab")
    assert [manager.get_queue("output").get_nowait() for _ in range(2)] == ["a", "b"]


def test_terminate_drops_the_rest():
    manager = manager_with(1, 2)
    feed = TFNode.DataFeed(manager)

    feed.terminate()

    assert (feed.should_stop(), feed.next_batch(1), manager.get("state")) == (True, [], "terminating")


@pytest.mark.parametrize("size", [1, 2, 5])
def test_workers_whose_shares_differ_by_a_row_get_the_same_number_of_batches(size):
    def batches(rows, smallest):
        manager = manager_with(*range(rows))
        manager.get_queue("input").end(smallest)
        return list(TFNode.DataFeed(manager).synchronous_batches(size))

    for smallest in range(1, 18):
        fewer, more = batches(smallest, smallest), batches(smallest + 1, smallest)
        assert len(fewer) == len(more) == -(-smallest // size)
        assert [row for batch in more for row in batch] == list(range(smallest + 1))
        assert all(1 <= len(batch) <= size + 1 for batch in fewer + more)
    assert batches(1, 0) == batches(0, 0) == []


def test_results_go_to_their_own_tasks_once_even_if_a_reply_is_lost():
    def collect(source, known):
        return verify(*receiver.collect(Collect(source, known, wait=0)), b"secret").results

    manager = manager_with()
    receiver = Receiver(manager.get_queue("input"), manager.get_queue("output"), b"secret")
    for source, number, rows in [("a", 0, [1, 2]), ("b", 0, [10]), ("a", 0, [1, 2]), ("a", 1, [3])]:
        receiver.put_chunk(PutChunk(source, number, [(len(rows), pickle.dumps(rows))], answered=True, last=number == 1))
    feed = TFNode.DataFeed(manager)

    feed.batch_results([-row for row in feed.next_batch(100)])

    assert [collect("a", 0), collect("a", 0), collect("a", 3), collect("b", 0)] == [[-1, -2, -3]] * 2 + [[], [-10]]
    with pytest.raises(ValueError, match="given 1 results, and 0 rows await one"):
        feed.batch_results([0])
    with pytest.raises(ConnectionError):
        verify(*receiver.collect(Collect("b", 0, wait=0)), b"another key")


@pytest.mark.parametrize(
    ("default", "path", "expected"),
    [
        ("file://", "hdfs://host/a", "hdfs://host/a"),
        ("file://", "/a", "file:///a"),
        ("file://", "a/b", "file:///work dir/a/b"),
        ("hdfs://host:8020", "/a", "hdfs://host:8020/a"),
        ("viewfs://", "a", f"viewfs:///user/{getpass.getuser()}/a"),
    ],
)
def test_paths_are_made_absolute(default, path, expected):
    assert TFNode.hdfs_path(SimpleNamespace(defaultFS=default, working_dir="/work dir"), path) == expected


@pytest.mark.parametrize(("count", "workers"), [(0, 2), (1, 3), (130, 2), (30_001, 3)])
def test_chunks_keep_every_row_and_their_shares_differ_by_one_at_most(count, workers):
    chunks = list(chunks_of(pieces_of(range(count)), workers))

    pieces = [piece for chunk in chunks for share in chunk for piece in share]
    assert [row for _, data in pieces for row in pickle.loads(data)] == list(range(count))
    for sizes in ([count_rows(share) for share in chunk] for chunk in chunks):
        assert sizes == [len(range(rank, sum(sizes), workers)) for rank in range(workers)]
