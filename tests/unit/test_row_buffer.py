"""From routed rows to each node's steps, without TensorFlow."""

import random

import pyarrow as pa
import pytest

from streamfit.protocol.errors import SourceError
from streamfit.protocol.schedule import Schedule, first_row_of
from streamfit.protocol.splits import SplitReport
from streamfit.protocol.training import AwaitSplits, PutRows, ReportSplits
from streamfit.worker.row_buffer import RowBuffer
from streamfit.worker.rows import RowQueue
from streamfit_connectors.records.contract import Column


def numbers(*values):
    return pa.record_batch({"n": pa.array(values, pa.int64())})


@pytest.mark.parametrize("memory", [0, 20, 1 << 20])
def test_only_the_attempt_that_reported_first_counts_whether_or_not_rows_spill(tmp_path, memory):
    buffer = RowBuffer(tmp_path)
    buffer.open("now", memory)
    buffer.put_rows(PutRows("now", [(0,)], 7), [numbers(1)])
    buffer.put_rows(PutRows("now", [(0,), (1,), (0,)], 8, [2, 1, 1]), [numbers(1, 2, 9, 3)])
    buffer.report(ReportSplits("now", [SplitReport((0,), attempt=8)]))
    buffer.put_rows(PutRows("now", [(0,)], 7), [numbers(2, 3)])
    buffer.report(ReportSplits("now", [SplitReport((0,), attempt=7)]))

    (split,) = buffer.await_splits(AwaitSplits("now", known=0, wait=0)).splits
    queue = RowQueue([Column("n", "int64")])
    queue.add(buffer.rows((0,), split.attempt))

    assert [queue.take(count)[0].tolist() for count in (1, 2)] == [[1], [2, 3]]
    with pytest.raises(LookupError):
        queue.take(1)


def test_bytes_stay_narrow_only_while_no_wider_rows_join_them():
    def pairs(kind, *rows):
        return pa.record_batch({"n": pa.array(rows, pa.list_(kind, 2))})

    queue = RowQueue([Column("n", "float32", (2,))])
    queue.add(iter([pairs(pa.uint8(), [1, 2], [3, 255]), pairs(pa.float32(), [-0.5, 300])]))

    taken = [queue.take(count)[0] for count in (1, 0, 2)]

    assert [(each.dtype.name, each.shape) for each in taken] == [
        ("uint8", (1, 2)),
        ("float32", (0, 2)),
        ("float32", (2, 2)),
    ]
    assert taken[2].tolist() == [[3, 255], [-0.5, 300]]


def test_a_task_of_an_abandoned_attempt_adds_nothing(tmp_path):
    buffer = RowBuffer(tmp_path)
    buffer.open("now", 0)

    with pytest.raises(KeyError, match="is over"):
        buffer.put_rows(PutRows("before", [(0,)], 0), [numbers(1)])


@pytest.mark.parametrize("seed", range(20))
def test_the_nodes_steps_add_up_to_the_same_minibatches_for_any_number_of_workers(seed):
    draw = random.Random(seed)
    workers, size = draw.randint(1, 5), draw.randint(5, 12)
    splits = [(draw.choice([0, 1, 2, 7, 40]), draw.randrange(workers)) for _ in range(6)]
    total = sum(rows for rows, _ in splits)
    minibatches = [[] for _ in range(0, total, size)]
    for rank in range(workers):
        schedule, mine, start, steps = Schedule(rank, workers, size), [], 0, []
        for number, (rows, rotation) in enumerate(splits, 1):
            schedule.add(rows, rotation)
            mine += range(start + first_row_of(rank, rotation, workers), start + rows, workers)
            start += rows
            while len(step_plan := schedule.take(3, final=number == len(splits))):
                steps += step_plan[:, 1].tolist()
        for minibatch, count in zip(minibatches, steps, strict=True):
            minibatch += [mine.pop(0) for _ in range(count)]

    assert list(map(sorted, minibatches)) == [list(range(at, min(at + size, total))) for at in range(0, total, size)]


def test_a_retry_that_reads_more_than_the_first_report_fails_the_attempt(tmp_path):
    buffer = RowBuffer(tmp_path)
    buffer.open("now", 0)
    buffer.report(ReportSplits("now", [SplitReport((0,), 1, consumed=5), SplitReport((0,), 2, consumed=3)]))
    assert [each.attempt for each in buffer.await_splits(AwaitSplits("now", 0, 0)).splits] == [1]

    buffer.report(ReportSplits("now", [SplitReport((0,), 3, consumed=6)]))

    with pytest.raises(SourceError, match="in the middle of a split"):
        buffer.await_splits(AwaitSplits("now", 1, 0))
