"""Nothing hangs, and the driver learns why."""

import time

import pytest
from pyspark.streaming import StreamingContext

from streamfit import ClusterError, ConfigError, ModelError
from streamfit.tfos import TFCluster
from tests.support import processes_of, wait_until


def read_all(_, ctx):
    feed = ctx.get_data_feed()
    while not feed.should_stop():
        feed.next_batch(10)


def test_an_exception_in_mid_feed_ends_train_with_its_traceback(sc, start):
    def fail(_, ctx):
        if ctx.task_index == 0:
            read_all(_, ctx)
        ctx.get_data_feed().next_batch(5)
        raise KeyError("the fifth row")

    with pytest.raises(ModelError, match=r"(?s)worker:1 on 127\.0\.0\.1.*in fail\n.*KeyError: 'the fifth row'"):
        start(fail).train(sc.range(10**12, numSlices=4), 1)


def test_an_exception_after_the_last_row_comes_out_of_shutdown(sc, start):
    def fail_late(_, ctx):
        read_all(_, ctx)
        raise KeyError("while exporting")

    cluster = start(fail_late)
    cluster.train(sc.range(100), 1)

    with pytest.raises(ModelError, match="while exporting"):
        cluster.shutdown()


def test_an_exception_fails_the_users_own_job_and_a_stream(sc, start):
    def fail(_, ctx):
        ctx.get_data_feed(False).next_batch(5)
        raise KeyError("no answer")

    with pytest.raises(Exception, match=r"(?s)in fail\n.*KeyError: 'no answer'"):
        start(fail, nodes=1).inference(sc.range(100)).collect()

    streaming, cluster = StreamingContext(sc, 0.2), start(fail, nodes=1)
    cluster.train(streaming.queueStream([list(range(10))]))
    streaming.start()
    with pytest.raises(ModelError, match="no answer"):
        cluster.shutdown(streaming)
    assert StreamingContext.getActive() is None


def test_a_function_that_returns_without_reading_ends_the_feed(sc, start):
    cluster = start(lambda *_: None)

    cluster.train(sc.range(10**12, numSlices=4))

    with pytest.raises(Exception, match="stopped reading with"):
        cluster.inference(sc.range(10)).collect()
    cluster.shutdown()


@pytest.mark.long
def test_shutdown_waits_for_an_export_that_takes_15_seconds(sc, start, tmp_path):
    def export_slowly(folder, ctx):
        read_all(folder, ctx)
        time.sleep(15)
        (folder / "model").touch()

    cluster = start(export_slowly, tmp_path, nodes=1)
    cluster.train(sc.range(10), 1)

    cluster.shutdown()

    assert (tmp_path / "model").exists()


@pytest.fixture
def start_and_await(start, tmp_path):
    """Starts one node, and waits until its function runs. Unpickling that can take longer than a short timeout."""

    def run(function, **options):
        mark = tmp_path / function.__name__
        cluster = start(lambda *arguments: mark.touch() or function(*arguments), nodes=1, **options)
        wait_until(mark.exists)
        return cluster

    return run


@pytest.mark.long
def test_a_feed_that_is_not_consumed_times_out_and_shows_where_the_function_is(sc, start_and_await):
    def stuck(*_):
        time.sleep(1000)

    def forgetful(_, ctx):
        read_all(_, ctx)

    with pytest.raises(ClusterError, match=r"(?s)`feed_timeout`.*10 rows are unread.*in stuck\n\s+time\.sleep"):
        start_and_await(stuck).train(sc.range(10, numSlices=1), 1, feed_timeout=1)
    with pytest.raises(Exception, match=r"`feed_timeout`.*10 await a result"):
        start_and_await(forgetful).inference(sc.range(10, numSlices=1), feed_timeout=1).collect()


def test_a_function_that_never_returns_meets_the_timeout(start_and_await):
    cluster = start_and_await(lambda *_: time.sleep(1000), input_mode=TFCluster.InputMode.TENSORFLOW)

    with pytest.raises(ClusterError, match=r"(?s)has not returned.*`timeout`.*time\.sleep"):
        cluster.shutdown(timeout=1)


def test_a_killed_node_is_named(sc, start):
    cluster = start(read_all)
    processes_of(cluster._nodes.members[1].node).program.kill()

    with pytest.raises(ClusterError, match=r"worker:1 on 127\.0\.0\.1 was lost.*lack of memory"):
        cluster.train(sc.range(100), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": 4}, r"4 task slots.*Lower `num_executors`"),
        ({"nodes": 1, "num_ps": 1}, "at least one worker"),
        ({"master_node": "boss"}, '"chief", "master"'),
        ({"reservation_timeout": 0}, "`reservation_timeout`: must be longer than zero"),
    ],
)
def test_a_cluster_that_cannot_be_formed_is_refused_in_its_own_words(start, options, message):
    with pytest.raises(ConfigError, match=message):
        start(read_all, **options)
