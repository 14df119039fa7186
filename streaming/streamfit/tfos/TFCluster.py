"""Runs a function on a TensorFlow cluster inside Spark: start it, feed it, shut it down."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamfit.cluster.transport import host_and_port
from streamfit.config.quantities import spell_duration
from streamfit.protocol.errors import ClusterError, ConfigError
from streamfit.tfos.driver.feeds import Feeds
from streamfit.tfos.driver.metrics import FeedMetrics, metrics_settings
from streamfit.tfos.driver.nodes import Nodes
from streamfit.tfos.messages import Role

if TYPE_CHECKING:
    from pyspark import SparkContext

log = logging.getLogger("streamfit")
_USUAL_EPOCHS = 10
_RETURN_SECONDS = 600
"""How long a function has to return after its feed has ended, unless `grace_secs` is longer."""


class InputMode:
    """Where the function gets its data."""

    TENSORFLOW = 0
    """The function reads its own data."""
    SPARK = 1
    """Spark feeds it."""


class _Unset(int):
    """A default that can be told from the same number, given on purpose."""


class TFCluster:
    """A running cluster, which `run` makes."""

    def __init__(self, sc: SparkContext, nodes: Nodes, metrics: FeedMetrics, input_mode: int) -> None:
        self._nodes = nodes
        self._feeds = Feeds(nodes, metrics)
        self._cleanup = ExitStack()
        for close in (metrics.close, self._feeds.close, nodes.close):
            self._cleanup.callback(close)
        self._is_shut_down = False
        self.sc = sc
        self.input_mode = input_mode
        self.defaultFS = nodes.default_fs
        self.working_dir = str(Path.cwd())
        self.num_executors = len(nodes.members)
        self.server = nodes.server
        self.metrics_url = metrics.url
        self.cluster_id = secrets.randbits(64)
        self.cluster_info = [asdict(member.info) for member in nodes.members]
        template: dict[str, list[int]] = {}
        for member in nodes.members:
            template.setdefault(member.role.job_name, []).append(member.role.executor_id)
        self.cluster_meta = {
            "id": self.cluster_id,
            "cluster_template": template,
            "num_executors": self.num_executors,
            "default_fs": self.defaultFS,
            "working_dir": self.working_dir,
            "server_addr": nodes.server.address,
        }

    def train(
        self,
        dataRDD: Any,
        num_epochs: int = 0,
        feed_timeout: float = 600,
        qname: str = "input",
        *,
        checkpoint: str | None = None,
    ) -> Any:
        """Sends rows evenly to the workers. `feed_timeout` is how long they may leave rows unread.

        An RDD is fed `num_epochs` times, where 0 means 10, and the call returns when it has been read. A DStream or a
        streaming DataFrame is fed until `shutdown`. For the second, Spark keeps its place under `checkpoint`, and the
        query is returned.
        """
        self._prepare_feed(feed_timeout, qname)
        if num_epochs < 0:
            raise ConfigError("`num_epochs` cannot be negative.")
        if getattr(dataRDD, "isStreaming", None) is True:
            return self._feeds.attach_frame(dataRDD, checkpoint)
        if hasattr(dataRDD, "foreachRDD"):
            return self._feeds.attach_dstream(dataRDD)
        epochs = [_as_rdd(dataRDD)] * (num_epochs or _USUAL_EPOCHS)
        with self._ending_at_failure():
            return self._feeds.feed(self.sc.union(epochs) if len(epochs) > 1 else epochs[0], time.time())

    def inference(self, dataRDD: Any, feed_timeout: float = 600, qname: str = "input") -> Any:
        """A lazy RDD or DStream with one result for each row, in order. Use it before `shutdown`."""
        self._prepare_feed(feed_timeout, qname)
        rows = dataRDD if hasattr(dataRDD, "foreachRDD") else _as_rdd(dataRDD)
        return rows.mapPartitions(self._feeds.feeder().inference)

    def shutdown(self, ssc: Any = None, grace_secs: float = 0, timeout: float = _Unset(259200)) -> None:
        """Waits for any stream to end and for the workers' functions to return, and ends the nodes.

        A stream ends with `ssc`, when a worker terminates its feed, or at `reservation.Client.request_stop`. The
        default `timeout` starts only after that, and -1 means none. An evaluator gets `grace_secs` more.
        """
        if self._is_shut_down:
            return
        nodes, started = self._nodes, time.monotonic()
        limit = timeout if timeout > 0 else None
        with self._cleanup:
            self._is_shut_down = True
            if ssc is not None or self._feeds.queries:
                if not self._feeds.await_streams(ssc, None if isinstance(timeout, _Unset) else limit):
                    raise ClusterError(f"The stream was still running after {spell_duration(timeout)} (`timeout`).")
                started = time.monotonic() if isinstance(timeout, _Unset) else started
            left, setting = limit and max(limit - (time.monotonic() - started), 0), "timeout"
            if self.input_mode == InputMode.SPARK:
                nodes.end_feed()
                if left is None or left > max(grace_secs, _RETURN_SECONDS):
                    left, setting = max(grace_secs, _RETURN_SECONDS), "grace_secs"
            nodes.await_return(nodes.workers, left, setting)
            evaluators = [each for each in nodes.members if each.role.job_name == "evaluator"]
            nodes.wait(lambda: all(each.report.returned for each in evaluators), grace_secs)

    def tensorboard_url(self) -> str | None:
        serving = (each for each in self.cluster_info if each["tb_port"])
        return next((f"http://{host_and_port(each['host'], each['tb_port'])}" for each in serving), None)

    def _prepare_feed(self, feed_timeout: float, qname: str) -> None:
        if self.input_mode != InputMode.SPARK:
            raise ConfigError("Only a cluster that was started with InputMode.SPARK can be fed.")
        if qname != "input":
            raise ConfigError('Spark feeds only the queue "input".')
        if not feed_timeout > 0:
            raise ConfigError("`feed_timeout` must be a number of seconds above zero.")
        with self._ending_at_failure():
            self._nodes.require_sound()
        self._nodes.feed_timeout = feed_timeout

    @contextmanager
    def _ending_at_failure(self) -> Iterator[None]:
        """A program that meets an error here seldom reaches its `shutdown`."""
        try:
            yield
        except BaseException:
            if self._nodes.failure:
                self._abandon()
            raise

    def _abandon(self) -> None:
        self._is_shut_down = True
        self._cleanup.close()


def run(
    sc: SparkContext,
    map_fun: Callable[[Any, Any], Any],
    tf_args: Any,
    num_executors: int,
    num_ps: int,
    tensorboard: bool = False,
    input_mode: int = InputMode.TENSORFLOW,
    log_dir: str | None = None,
    driver_ps_nodes: bool = False,
    master_node: str | None = None,
    reservation_timeout: float = 600,
    queues: Sequence[str] = ("input", "output", "error"),
    eval_node: bool = False,
    release_port: bool = True,
) -> TFCluster:
    """Starts `num_executors` nodes, each of which calls `map_fun(tf_args, ctx)`, and returns while they run."""
    if input_mode not in (InputMode.TENSORFLOW, InputMode.SPARK):
        raise ConfigError(f"`input_mode` is {input_mode!r}, and must be InputMode.SPARK or InputMode.TENSORFLOW.")
    roles = _roles(num_executors, num_ps, master_node, eval_node)
    settings = metrics_settings(sc)
    with ExitStack() as undo:
        nodes = Nodes(sc, roles, reservation_timeout, on_driver=num_ps if driver_ps_nodes else 0)
        undo.callback(nodes.close)
        metrics = FeedMetrics(nodes, settings)
        undo.callback(metrics.close)
        if tensorboard:
            nodes.start_tensorboard(log_dir)
        nodes.run(map_fun, tf_args, release_port=release_port)
        undo.pop_all()
    cluster = TFCluster(sc, nodes, metrics, input_mode)
    log.info("Started %s. The driver listens at %s.", ", ".join(map(str, nodes.members)), nodes.server.address)
    if tensorboard:
        log.info("TensorBoard: %s", cluster.tensorboard_url())
    return cluster


def _roles(num_executors: int, num_ps: int, master_node: str | None, eval_node: bool) -> list[Role]:
    if master_node not in (None, "", "chief", "master"):
        raise ConfigError(f'`master_node` is {master_node!r}, and must be "chief", "master" or None.')
    jobs = ["ps"] * num_ps + ([master_node] if master_node else []) + ["evaluator"] * bool(eval_node)
    if num_ps < 0 or num_executors < len(jobs) + (not master_node):
        raise ConfigError(
            f"`num_executors` is {num_executors}, and must cover the {num_ps} parameter servers, "
            f"{'the evaluator, ' * bool(eval_node)}and at least one worker or chief."
        )
    jobs += ["worker"] * (num_executors - len(jobs))
    return [Role(number, job, jobs[:number].count(job)) for number, job in enumerate(jobs)]


def _as_rdd(data: Any) -> Any:
    if getattr(data, "isStreaming", None) is False:
        return data.rdd
    if not hasattr(data, "mapPartitions"):
        raise ConfigError(f"A cluster cannot be fed this {type(data).__name__}. Give it an RDD or a DStream.")
    return data
