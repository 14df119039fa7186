"""Those of `Trainer`'s metrics that can be known when the model is the user's. A row is trained once it is read."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING

from prometheus_client.core import Metric

from streamfit.config.settings import MetricsSettings
from streamfit.config.validation import validate
from streamfit.observability.collector import StateCollector
from streamfit.observability.lag import Lag
from streamfit.observability.monitor import Monitor
from streamfit.observability.server import MetricsServer
from streamfit.observability.state import ServiceState
from streamfit.protocol.ranges import Position
from streamfit.sources.upstream import find_upstream
from streamfit.store.manifest import Manifest, Rows
from streamfit.tfos.driver.nodes import NO_REPORT, Nodes
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame

_KNOWN = ("feed_lag_", "retention_", "source_reachable", "ignored_files", "rows", "workers_", "seconds_since_last_data")


def metrics_settings(context: SparkContext) -> MetricsSettings:
    """They come through `--conf`, so that a program needs no edit."""
    prefix = "spark.streamfit.metrics."
    keys = {key.removeprefix(prefix): value for key, value in context.getConf().getAll() if key.startswith(prefix)}
    numbered = {key: int(value) if key == "port" and value.isdecimal() else value for key, value in keys.items()}
    return validate(MetricsSettings, numbered, lambda place: prefix + ".".join(place))


class FeedMetrics:
    """Serves a cluster's rows and lag to Prometheus."""

    def __init__(self, nodes: Nodes, settings: MetricsSettings) -> None:
        self._nodes = nodes
        self._source = ServiceState(None, phase="waiting", live_workers=lambda: nodes.cluster.live)
        self._follows_a_frame = False
        self._monitor: Monitor | None = None
        self._in_hand: list[float] = []
        self._server = MetricsServer(settings, self)
        self.url = self._server.url

    @contextmanager
    def feeding(self, arrived: float) -> Iterator[None]:
        """A DStream's queued batches are younger than the one in hand, so that one's time is the oldest."""
        self._in_hand.append(arrived)
        try:
            yield
        finally:
            self._in_hand.remove(arrived)

    def follow(self, stream: DataFrame, log: QueryLog) -> None:
        """A DataFrame's backlog is in its source, so its lag is measured there or not at all."""
        self._follows_a_frame = True
        if self._monitor is None and (upstream := find_upstream(stream, None, log, deterministic=False)).lag_probe:
            self._monitor, self._log, self._end_of = Monitor(upstream.lag_probe, self._source), log, upstream.end_of
            if (done := log.last_committed()) is not None:
                self.fed(log, done)
            self._monitor.start()

    def fed(self, log: QueryLog, number: int) -> None:
        if self._monitor and log is self._log:
            self._source.head = Manifest(position=Position(end=self._end_of(number)))

    def collect(self) -> Iterator[Metric]:
        reports = [each.report for each in self._nodes.workers if each.report is not NO_REPORT]
        rows = Rows(trained=sum(each.taken for each in reports), skipped=sum(each.discarded for each in reports))
        state = copy(self._source)
        state.head, state.observers = Manifest(rows=rows), []
        state.last_data = time.monotonic() - min((report.quiet for report in reports), default=0)
        if not self._follows_a_frame:
            waiting = (time.time() - report.oldest for report in reports if report.oldest is not None)
            state.lag = Lag(min([*self._in_hand, *waiting], default=None)) if self._nodes.feed_timeout else None
        return (
            each for each in StateCollector(state).collect() if each.name.removeprefix("streamfit_").startswith(_KNOWN)
        )

    def close(self) -> None:
        self._server.stop()
        if self._monitor:
            self._monitor.stop(timeout=10)
