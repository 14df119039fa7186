"""Feeds RDDs and streams to a cluster's workers."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pyspark import RDD
from pyspark.serializers import AutoBatchedSerializer, BatchedSerializer, CPickleSerializer, NoOpSerializer

from streamfit.cluster.jobs import cancellable, spark_message
from streamfit.protocol.errors import ClusterError, StreamfitError
from streamfit.sources import rdds
from streamfit.sources.query import Query
from streamfit.tfos.driver.metrics import FeedMetrics
from streamfit.tfos.driver.nodes import Nodes
from streamfit.tfos.tasks.feeding import Feeder
from streamfit_connectors.filesystems.locations import open_folder
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Feeds:
    """The Spark jobs and streams that feed one cluster."""

    def __init__(self, nodes: Nodes, metrics: FeedMetrics) -> None:
        self._nodes = nodes
        self._metrics = metrics
        self._name = uuid.uuid4().hex
        self._busy = threading.Lock()
        self._stopping = False
        self._scratch = ExitStack()
        self._fed: dict[QueryLog, int] = {}
        self.queries: list[Query] = []

    def feeder(self) -> Feeder:
        nodes = self._nodes
        assert nodes.feed_timeout is not None
        return Feeder(tuple(each.node.program.peer for each in nodes.workers), nodes.feed_timeout, nodes.reply_key)

    def feed(self, rdd: RDD[Any], arrived: float) -> None:
        """Returns when the workers have taken every row, or have all stopped reading."""
        nodes = self._nodes
        nodes.require_sound()
        with self._metrics.feeding(arrived):
            try:
                with cancellable(rdd.context, "feed the workers", lambda: bool(nodes.failure or self._nobody_reads())):
                    if rdd.getNumPartitions() and not self._nobody_reads():
                        self._run_job(rdd)
            except ClusterError:
                # A task's complaint can arrive before its cause.
                if not nodes.wait(self._nobody_reads, 3):
                    raise
            for worker in nodes.workers:
                nodes.wait(lambda: (report := nodes.refresh(worker, 0.5)) and not report.waiting)  # noqa: B023

    def attach_dstream(self, stream: Any) -> None:
        rdds.receivers[self._name] = self
        rdds.forward(stream, self._name)

    def on_rdd(self, time_ms: int, rdd: RDD[Any]) -> None:
        self.feed(rdd, time_ms / 1000)

    def attach_frame(self, stream: DataFrame, checkpoint: str | None) -> Any:
        """Without a `checkpoint`, Spark's is temporary, and the next run starts the stream again."""
        context = stream.sparkSession.sparkContext
        root = open_folder(checkpoint or f"file:{self._scratch.enter_context(TemporaryDirectory())}", context)
        log = QueryLog(root, "spark")
        self._metrics.follow(stream, log)

        def on_batch(frame: DataFrame, number: int) -> None:
            with self._busy:
                if self._stopping:
                    raise ClusterError("The cluster is stopping, so this batch is left for the next run.")
                self.feed(frame.rdd, time.time())
                self._fed[log] = number
                self._metrics.fed(log, number)

        self.queries.append(Query(stream, log, 1, on_batch))
        return self.queries[-1].handle

    def await_streams(self, ssc: Any, seconds: float | None) -> bool:
        """Until every stream has ended, or someone has asked them to. Then they are stopped."""
        try:
            ended = self._nodes.wait(lambda: self._have_ended(ssc) or self._are_unwanted(), seconds)
        except BaseException:
            self._stop(ssc, gracefully=False)
            raise
        self._stop(ssc, gracefully=ended)
        return ended

    def close(self) -> None:
        rdds.receivers.pop(self._name, None)
        self._stop(None, gracefully=False)
        self._scratch.close()

    def _run_job(self, rdd: RDD[Any]) -> None:
        form: Any = rdd._jrdd_deserializer
        is_stored = type(rdd) is RDD or rdd.is_cached  # otherwise its rows are made in the feeding task itself
        is_pickled = type(form) in (BatchedSerializer, AutoBatchedSerializer) and isinstance(
            form.serializer, CPickleSerializer
        )
        if is_stored and is_pickled:
            RDD(rdd._jrdd, rdd.context, NoOpSerializer()).foreachPartition(self.feeder().train_pickled)
        else:
            rdd.foreachPartition(self.feeder().train)

    def _nobody_reads(self) -> bool:
        return all(each.report.closed for each in self._nodes.workers)

    def _are_unwanted(self) -> bool:
        terminated = any(each.report.terminated for each in self._nodes.workers)
        return self._nodes.server.done or terminated or self._nobody_reads()

    def _have_ended(self, ssc: Any) -> bool:
        waits: list[Callable[..., Any]] = [query.handle.awaitTermination for query in self.queries]
        try:
            return all([wait(0.1) for wait in waits + ([ssc.awaitTerminationOrTimeout] if ssc else [])])  # noqa: C419
        except StreamfitError:
            raise
        except Exception as error:
            self._nodes.require_sound()
            raise ClusterError(f"The stream failed: {spark_message(error)}") from None

    def _stop(self, ssc: Any, gracefully: bool) -> None:
        if ssc is not None:
            with suppress(Exception):  # the JVM may be gone
                ssc.stop(stopSparkContext=False, stopGraceFully=gracefully)
        self._stopping = True
        if gracefully:
            with self._busy:
                # Or the next run would feed the last batch again.
                self._nodes.wait(lambda: all(log.last_committed() == fed for log, fed in self._fed.items()), 10)
        for query in self.queries:
            query.stop()
