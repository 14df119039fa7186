"""The node program that runs a TensorFlowOnSpark function. Its commands come from the driver."""

from __future__ import annotations

import json
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyspark import SparkFiles

from streamfit.cluster.addresses import reserve_port
from streamfit.cluster.transport import Peer, sign
from streamfit.config.code import Code
from streamfit.tfos import gpu_info
from streamfit.tfos.alias import write_alias
from streamfit.tfos.node import client
from streamfit.tfos.node.receiving import Receiver
from streamfit.tfos.node.tensorboard import start_tensorboard
from streamfit.tfos.reservation import TOKEN_VARIABLE
from streamfit.tfos.TFManager import TFManager
from streamfit.tfos.TFSparkNode import TFNodeContext

if TYPE_CHECKING:
    from streamfit.worker.server import Runner


@dataclass(frozen=True)
class Role:
    executor_id: int
    job_name: str
    task_index: int


@dataclass(frozen=True)
class Call:
    function: Code
    arguments: bytes
    """Pickled, since they may need the function's modules."""
    cluster_spec: dict[str, list[str]]
    num_workers: int
    release_port: bool
    keeps_result: bool


class Function:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._manager = TFManager()
        self._inbox = self._manager.get_queue("input")
        self._returned = False
        self._error: str | None = None

    def progress(self) -> int:
        return 0

    def is_transient(self, error: BaseException) -> bool:
        return False

    def prepare(self, role: Role, driver: Peer, reply_key: bytes, default_fs: str, transfer_timeout: float) -> int:
        """Returns the port that is held for TensorFlow's server."""
        folder = self._runner.folder
        client.connect(driver, folder, transfer_timeout)
        os.environ[TOKEN_VARIABLE] = driver.token
        write_alias(folder / "tfspark.zip")
        sys.path.insert(0, str(folder / "tfspark.zip"))
        SparkFiles._root_directory, SparkFiles._is_running_on_worker = self._runner.orders.spark_files, True
        self._reply_key = reply_key
        self._receiver = Receiver(self._inbox, self._manager.get_queue("output"), reply_key)
        self._runner.handlers.update(
            self._receiver.handlers(), report=self._report, end=self._inbox.end, fail=self._fail
        )
        socket = reserve_port(self._runner.orders.host, int(os.environ.get("TENSORFLOW_PORT", 0)))
        self._context = TFNodeContext(
            role.executor_id, role.job_name, role.task_index, {}, default_fs, str(Path.cwd()), self._manager, socket
        )
        return socket.getsockname()[1]

    def take_gpus(self, count: int, neighbour: int) -> None:
        """For a node that Spark gave none, on a host whose GPUs Spark does not manage."""
        if gpu_info.is_gpu_available():
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu_info.get_gpus(count, neighbour))

    def tensorboard(self, log_dir: str | None, timeout: float) -> dict[str, int]:
        folder = log_dir or f"tensorboard_{self._context.executor_id}"
        local = self._context.synced_dir(folder) if client.is_hadoop(folder) else str(client.local_form(folder))
        return start_tensorboard(self._runner.orders.host, local, timeout)

    def run(self, call: Call) -> None:
        """The driver learns the outcome from `report`."""
        try:
            try:
                result = self._call(call)
            except SystemExit as ending:
                if ending.code:
                    raise
                result = None
            finally:
                self._context.sync()
            if call.keeps_result:
                self._runner.blobs["result"] = sign(result, self._reply_key)
        except BaseException:
            self._error = traceback.format_exc().strip()
            self._fail(f"{self._context.job_name}:{self._context.task_index} failed: {self._error}")
            print(self._error, file=sys.stderr)
        self._inbox.close()
        self._returned = True

    def _call(self, call: Call) -> Any:
        context = self._context
        context.cluster_spec, context.num_workers = call.cluster_spec, call.num_workers
        if {"chief", "master"} & call.cluster_spec.keys():
            task = {"type": context.job_name, "index": context.task_index}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": call.cluster_spec, "task": task, "environment": "cloud"})
        function = call.function.load(self._runner.folder)
        arguments = pickle.loads(call.arguments)
        if isinstance(arguments, list):
            sys.argv = arguments
        if call.release_port:
            context.release_port()
        return function(arguments, context)

    def _fail(self, message: str) -> None:
        self._receiver.failure = self._receiver.failure or message

    def _report(self, wait_for_drain: float = 0, with_stack: bool = False) -> dict[str, Any]:
        self._inbox.is_drained(wait_for_drain)
        outcome = {"returned": self._returned, "error": self._error}
        outcome["terminated"] = self._manager.get("state") == "terminating"
        return self._inbox.account() | outcome | ({"stack": _main_stack()} if with_stack else {})


def _main_stack() -> str:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    ours = max((index for index, frame in enumerate(frames) if frame.filename == __file__), default=-1)
    return "".join(traceback.format_list(frames[ours + 1 :])).rstrip()
