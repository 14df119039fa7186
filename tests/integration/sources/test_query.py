"""A directory's query is started anew for as long as a job cleans, so stopped ones must not pile up."""

import gc
import threading

import pytest

from streamfit.sources.files.directory import listing_session, listing_stream
from streamfit.sources.query import Query, query_log
from streamfit_connectors.filesystems.local import LocalFolder
from tests.support import wait_until


@pytest.mark.parametrize("fails", [False, True])
def test_a_stopped_query_leaves_no_callback_thread_and_is_collected_in_the_jvm(spark, tmp_path, fails):
    (drops := tmp_path / "drops").mkdir()
    (drops / "a.csv").write_text("id\n1\n")
    threads, queries = [], []

    def on_batch(frame, number):
        threads.append(threading.current_thread())
        if fails:
            raise OSError("the store is down")

    for generation in range(2):
        stream = listing_stream(spark, LocalFolder(drops), None)
        log = query_log(LocalFolder(tmp_path / "root"), generation)
        query = Query(stream, log, None, on_batch)
        wait_until(lambda handle=query.handle: not handle.isActive)
        queries.append(spark._jvm.java.lang.ref.WeakReference(query.handle._jsq.streamingQuery()))
        query.stop()

    def is_first_collected():
        gc.collect()
        spark._jvm.System.gc()
        return queries[0].refersTo(None)

    assert len(threads) == 2
    wait_until(lambda: not any(each.is_alive() for each in threads), timeout=20)
    wait_until(is_first_collected, timeout=20)


def test_a_listing_caches_no_file_status_and_leaves_the_users_cache_on(spark):
    def cache_of(session):
        caches = spark._jvm.org.apache.spark.sql.execution.datasources.FileStatusCache
        return caches.getOrCreate(session._jsparkSession).getClass().getSimpleName()

    assert cache_of(listing_session(spark)) == "NoopCache$"
    assert cache_of(spark) != "NoopCache$"
