"""A group of nodes that live and die together."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from pyarrow import flight

from streamfit.cluster.halt import Halt
from streamfit.cluster.jobs import cancellable
from streamfit.cluster.node_config import LEASE_SECONDS
from streamfit.cluster.slots import await_slots, require_own_gpus
from streamfit.cluster.transport import Client, Peer, WireError
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import ClusterSettings
from streamfit.protocol import errors
from streamfit.protocol.errors import ClusterError, ConfigError, ModelError

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")
_CALL_SECONDS = 3.0
_RENEW_SECONDS = 1.0
_CAUSE_SECONDS = 1.5


class Node:
    def __init__(self, rank: int, report: dict[str, Any], token: str) -> None:
        self.rank = rank
        self.host: str = report["host"]
        self.pid: int = report["pid"]
        self.gpus: list[str] = report["gpus"]
        self.supervisor = Client(Peer(self.host, report["supervisor"], token))
        self.program = Client(Peer(self.host, report["program"], token))
        self.failure: str | None = None

    def __str__(self) -> str:
        return f"node {self.rank} on {self.host}"


class Cluster:
    def __init__(self, nodes: Sequence[Node], settings: ClusterSettings, halt: Halt) -> None:
        self.nodes = nodes
        self._settings = settings
        self._halt = halt
        self._numbers = itertools.count(1)
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(len(nodes), "streamfit-node")
        for node in nodes:
            threading.Thread(target=self._keep_lease, args=(node,), name="streamfit-lease", daemon=True).start()

    @classmethod
    def launch(
        cls,
        context: SparkContext,
        program: str,
        settings: ClusterSettings,
        halt: Halt,
        *,
        echoes: bool = False,
        beside_driver: Sequence[str] = (),
    ) -> Cluster:
        """`beside_driver` has an address of this host for each further node to start here. Those come first."""
        from streamfit.cluster.launch import Launch

        await_slots(context, settings.workers, settings.start_timeout, halt)
        token = secrets.token_urlsafe(32)
        cores = int(context.getConf().get("spark.executor.cores") or 0) or None
        launch = Launch(program, token, settings.address, settings.start_timeout, settings.threads, cores, echoes)
        reports = _run_launch_job(context, launch, settings, halt)
        reports[:0] = [launch.here(host, [], len(beside_driver)) for host in beside_driver]
        started = [Node(rank, report, token) for rank, report in enumerate(reports) if "error" not in report]
        cluster = cls(started, settings, halt) if started else None
        try:
            for report in (report for report in reports if "error" in report):
                if report.get("kind") == "storage":
                    raise errors.StorageError(report["error"])
                kind = ConfigError if report["final"] else ClusterError
                raise kind(f"A node could not start on {report['host']}: {report['error']}")
            require_own_gpus(reports)
        except BaseException:
            if cluster:
                cluster.stop()
            raise
        assert cluster is not None
        return cluster

    @property
    def chief(self) -> Node:
        return self.nodes[0]

    @property
    def live(self) -> int:
        return 0 if self._stopped.is_set() else sum(node.failure is None for node in self.nodes)

    def require_alive(self) -> None:
        self._halt.raise_if_forced()
        if failure := next((node.failure for node in self.nodes if node.failure), None):
            raise ClusterError(failure)
        if self._stopped.is_set():
            raise ClusterError("The nodes have been stopped.")

    def everywhere(self, name: str, /, **arguments: Any) -> list[Any]:
        return self.each(lambda node: self.command(node, name, **arguments))

    def each(self, action: Callable[[Node], T]) -> list[T]:
        """Ends at the first failure, since the other nodes may wait for the failed one for ever."""
        if len(self.nodes) == 1:
            return [action(self.chief)]
        futures = [self._pool.submit(action, node) for node in self.nodes]
        wait(futures, return_when=FIRST_EXCEPTION)
        wait(futures, _CAUSE_SECONDS)  # a peer's complaint can arrive before its cause
        if failures := [error for future in futures if future.done() and (error := future.exception())]:
            raise min(failures, key=lambda error: isinstance(error, ClusterError))
        return [future.result() for future in futures]

    def command(self, node: Node, name: str, /, **arguments: Any) -> Any:
        """Runs a method of the node's program. It may take any time, as long as it makes progress."""
        request = {"number": next(self._numbers), "name": name, "arguments": arguments}
        setting = "start_timeout" if name in ("free_port", "start", "bind") else "stall_timeout"
        reply = self.poll(node, "command", request, lambda reply: "progress" not in reply, setting)
        if error := reply.get("error"):
            kind = getattr(errors, error["kind"], ClusterError)
            failed = kind in (ModelError, ClusterError)
            raise kind(f"In `{name}`, {node} failed: {error['message']}" if failed else error["message"])
        return reply["result"]

    def begin(self, node: Node, name: str, /, **arguments: Any) -> None:
        """Starts a method of the node's program, and does not wait for it."""
        request = {"number": next(self._numbers), "name": name, "arguments": arguments}
        self.poll(node, "command", request, lambda _: True, "start_timeout")

    def poll(self, node: Node, call: str, request: dict[str, Any], done: Callable[[Any], bool], setting: str) -> Any:
        """Repeats a call until it is done. A changed reply counts as progress."""
        patience = getattr(self._settings, setting)
        last, deadline = None, time.monotonic() + patience
        while time.monotonic() < deadline:
            self.require_alive()
            try:
                reply = node.program.call(call, _CALL_SECONDS, **request)
            except flight.FlightTimedOutError:
                continue
            except WireError as error:
                raise self._lost(node, error) from None
            if done(reply):
                return reply
            if reply != last:
                last, deadline = reply, time.monotonic() + patience
        raise ClusterError(
            f"In `{request.get('name', call)}`, {node} made no progress for {spell_duration(patience)}. "
            f"If it was only slow, raise `{setting}`."
        )

    def transfer(self, node: Node, action: Callable[[Client, float], T]) -> T:
        try:
            return action(node.program, self._settings.stall_timeout)
        except WireError as error:
            raise self._lost(node, error) from None

    def stop(self) -> None:
        """A node that cannot be reached exits by itself when its lease runs out."""
        if self._stopped.is_set():
            return
        self._stopped.set()

        def dismiss(node: Node) -> None:
            with suppress(*WireError):
                node.supervisor.call("stop", _CALL_SECONDS)

        threads = [threading.Thread(target=dismiss, args=(node,)) for node in self.nodes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self._pool.shutdown(wait=False)

    def _lost(self, node: Node, error: Exception) -> ClusterError:
        """The supervisor knows more than the broken connection does."""
        deadline = time.monotonic() + 2 * _RENEW_SECONDS
        while not node.failure and time.monotonic() < deadline and not self._stopped.wait(0.05):
            pass
        return ClusterError(node.failure or f"The connection to {node} failed: {_first_line(error)}")

    def _keep_lease(self, node: Node) -> None:
        misses = 0
        while not node.failure and not self._stopped.is_set():
            try:
                reply = node.supervisor.call("renew", _CALL_SECONDS)
            except WireError as error:
                misses += 1
                refused = "Connection refused" in str(error)
                if refused or misses * (_CALL_SECONDS + _RENEW_SECONDS) >= LEASE_SECONDS:
                    what = "is gone; its executor may have been lost" if refused else "does not answer"
                    node.failure = f"The supervisor of {node} {what}."
            else:
                misses = 0
                if (status := reply["exit_status"]) is not None:
                    node.failure = f"The process of {node} {_ending(status)}. Its log ends:\n{reply['log']}"
            self._stopped.wait(_RENEW_SECONDS)


def _run_launch_job(
    context: SparkContext, launch: Callable[..., Any], settings: ClusterSettings, halt: Halt
) -> list[dict[str, Any]]:
    deadline = time.monotonic() + settings.start_timeout
    try:
        with cancellable(context, "start the nodes", lambda: time.monotonic() > deadline or halt.asked.is_set()):
            workers = context.parallelize(range(settings.workers), settings.workers)
            return workers.barrier().mapPartitions(launch).collect()
    except ClusterError as error:
        halt.sleep(0)
        if "ModuleNotFoundError" in str(error):
            raise ModelError(f"An executor lacks a package; ship one with --archives. {error}") from None
        if time.monotonic() > deadline:
            raise ClusterError(
                f"Spark did not start {settings.workers} tasks at once within `start_timeout` "
                f"({spell_duration(settings.start_timeout)}). Other jobs may be holding its slots."
            ) from None
        raise


def _ending(status: int) -> str:
    if status == -9:
        return "was killed, perhaps for lack of memory (see spark.executor.memoryOverhead)"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
