"""A node's program process: it serves the feed, and runs the driver's commands on its main thread."""

from __future__ import annotations

import errno
import gc
import os
import queue
import select
import shutil
import signal
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pyarrow as pa

from streamfit.cluster.node_config import LEASE_SECONDS, NodeConfig, announce_port
from streamfit.cluster.transport import Server, to_bytes
from streamfit.protocol.disks import EXECUTOR_SCRATCH
from streamfit.protocol.errors import StorageError, StreamfitError
from streamfit.worker.row_buffer import RowBuffer

POLL_SECONDS = 0.5


class Runner:
    """Keras keeps state for each thread, so the program is only ever called from one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.orders = NodeConfig.read(folder)
        self.staging = RowBuffer(folder)
        self.blobs: dict[str, bytes] = {}
        """Large arguments and results, which travel apart from their command."""
        self.handlers: dict[str, Any] = {
            "command": self._command,
            "put_blob": self._put_blob,
            "take_blob": lambda name: self.blobs.pop(name),
            **self.staging.handlers(),
        }
        """Calls that are answered on other threads, even during a command. A program may add its own."""
        self._program: Any = None
        self._queue: queue.SimpleQueue[tuple[str, dict[str, Any], Future[Any]]] = queue.SimpleQueue()
        self._latest: tuple[int, Future[Any]] = (0, Future())
        self._lock = threading.Lock()

    def serve(self) -> None:
        server = Server(self.orders.host, self.orders.token, self.handlers)
        announce_port(self.folder, "program", server.port)
        while True:
            name, arguments, outcome = self._queue.get()
            try:
                self._program = self._program or _import_quickly(self.orders.program)(self)
                outcome.set_result({"result": getattr(self._program, name)(**arguments)})
            except BaseException as error:  # also a sys.exit in the user's code
                with suppress(OSError):  # the log's disk may be full
                    traceback.print_exc()
                outcome.set_result({"error": self._describe(error)})

    def _command(self, number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Sent again and again until it has an outcome, and run once."""
        with self._lock:
            if number > self._latest[0]:
                self._latest = (number, Future())
                self._queue.put((name, arguments, self._latest[1]))
            outcome = self._latest[1]
        try:
            return outcome.result(POLL_SECONDS)
        except TimeoutError:
            return {"progress": self._program.progress() if self._program else 0}

    def _put_blob(self, batches: list[pa.RecordBatch], name: str) -> None:
        self.blobs[name] = to_bytes(batches)

    def _describe(self, error: BaseException) -> dict[str, str]:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # as in writing shipped code
            error = StorageError(EXECUTOR_SCRATCH.explain(error.filename or self.folder.parent, error))
        if isinstance(error, StreamfitError):
            return {"kind": type(error).__name__, "message": str(error)}
        passing = self._program is not None and self._program.is_transient(error)
        text = "".join(traceback.format_exception(error)).strip()
        return {"kind": "ClusterError" if passing else "ModelError", "message": text}


def _import_quickly(name: str) -> Any:
    """The garbage collector would spend a third of TensorFlow's import on objects that live for ever."""
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()


def _exit_with_supervisor(folder: Path, group: int) -> None:
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        while select.select([pipe], [], [], LEASE_SECONDS)[0] and os.read(pipe, 1 << 16):
            pass
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(group, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


if __name__ == "__main__":
    _exit_with_supervisor(Path(sys.argv[1]), int(sys.argv[2]))
    Runner(Path(sys.argv[1])).serve()
