"""A node's program process: it serves the feed, and runs the driver's commands on its main thread."""

from __future__ import annotations

import errno
import queue
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from streamfit.cluster.node_config import NodeConfig
from streamfit.cluster.transport import Handlers, Server
from streamfit.protocol.disks import EXECUTOR_SCRATCH
from streamfit.protocol.errors import ClusterError, ModelError, StorageError, StreamfitError
from streamfit.protocol.messages import Command, CommandStatus, Failure, RunCommand

POLL_SECONDS = 0.5
_COMMANDS_REMEMBERED = 64


class Program(Protocol):
    """What a node runs. It is made from the `Runner` when the first command comes."""

    commands: Handlers

    def progress(self) -> int:
        """A number that changes while a long command gets on. It is called from another thread."""

    def is_transient(self, error: BaseException) -> bool:
        """Whether a library's error is the cluster's fault, rather than the model's."""


class Runner:
    """Answers a node's requests. It runs commands in turn on one thread, as Keras keeps state for each thread."""

    def __init__(self, folder: Path, config: NodeConfig, program_class: Future[Any]) -> None:
        self.folder = folder
        self.config = config
        self._program_class = program_class
        self.handlers: Handlers = {RunCommand: self._run_command}
        """Requests that are answered on other threads, even during a command. A program adds its own."""
        self._program: Program | None = None
        self._queue: queue.SimpleQueue[tuple[Command[Any], Future[CommandStatus]]] = queue.SimpleQueue()
        self._statuses: dict[int, Future[CommandStatus]] = {}
        self._newest = 0
        self._lock = threading.Lock()
        self.server = Server(config.host, config.token, self.handlers)

    def serve(self) -> None:
        while True:
            command, status = self._queue.get()
            try:
                program = self._program = self._program or self._program_class.result()(self)
                status.set_result(CommandStatus(True, result=program.commands[type(command)](command)))
            except BaseException as error:  # also a sys.exit in the user's code
                with suppress(OSError):  # the log's disk may be full
                    traceback.print_exc()
                status.set_result(CommandStatus(True, failure=Failure.of(self._classified(error))))

    def _run_command(self, request: RunCommand) -> CommandStatus:
        """Each command has a status of its own, as several of the driver's threads may be waiting."""
        with self._lock:
            if request.number not in self._statuses and request.number > self._newest - _COMMANDS_REMEMBERED:
                self._newest = max(self._newest, request.number)
                self._statuses[request.number] = Future()
                self._statuses.pop(request.number - _COMMANDS_REMEMBERED, None)
                self._queue.put((request.command, self._statuses[request.number]))
            status = self._statuses[request.number]
        try:
            return status.result(POLL_SECONDS)
        except TimeoutError:
            return CommandStatus(False, self._program.progress() if self._program else 0)

    def _classified(self, error: BaseException) -> StreamfitError:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # as in writing shipped code
            return StorageError(EXECUTOR_SCRATCH.explain(error.filename or self.folder.parent, error))
        if isinstance(error, StreamfitError):
            return error
        kind = ClusterError if self._program and self._program.is_transient(error) else ModelError
        return kind("".join(traceback.format_exception(error)).strip())
