"""The supervisor's hold on a node's program, which the node's template process forks."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from streamfit.cluster.node_config import FORK, PORT_FILE

_WAIT_SECONDS = 1.0
_KILL_SECONDS = 2.0


class Programs:
    """Runs a node's programs one after another. The driver numbers them from 1. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own_files = {*folder.iterdir(), folder / PORT_FILE}
        self._changed = threading.Condition()
        self._wanted = self._number = 0
        self._port: int | None = None
        self._status: int | None = None
        self._is_running = self._has_ended = False
        reader, writer = os.pipe()
        self._template = subprocess.Popen(
            [sys.executable, "-P", "-m", "streamfit.worker.template", str(folder), str(os.getpid()), str(writer)],
            stdin=subprocess.PIPE,
            pass_fds=[writer],
        )
        os.close(writer)
        assert self._template.stdin is not None
        self._pulse = self._template.stdin.fileno()
        os.set_blocking(self._pulse, False)
        self._reports = os.fdopen(reader)
        threading.Thread(target=self._run, daemon=True).start()

    def pulse(self, byte: bytes = b".") -> None:
        """Tells the other processes that the supervisor lives. Without that they end the node."""
        with suppress(OSError):  # they have ended, or are frozen themselves
            os.write(self._pulse, byte)

    def start(self, number: int) -> int | None:
        """Puts that program in place of any earlier one, and waits briefly for its port."""
        with self._changed:
            if number > self._wanted:
                self._wanted = number
                if self._number:
                    self._kill()
                self._changed.notify_all()
            return self._await(number, lambda: self._port)

    def exit_status(self, number: int) -> int | None:
        """Waits briefly for that program to end by itself."""
        with self._changed:
            return self._await(number, lambda: self._status)

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            if self._port:
                self._kill()
                self._changed.wait_for(lambda: not self._is_running, _KILL_SECONDS)  # for its parent to reap it
        self._template.kill()
        self._template.wait()

    def _await(self, number: int, read: Callable[[], int | None]) -> int | None:
        def is_known() -> bool:
            return number == self._number == self._wanted and not self._has_ended and read() is not None

        return read() if self._changed.wait_for(is_known, _WAIT_SECONDS) else None

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted > self._number and not self._has_ended)
                self._number, self._port, self._status, self._is_running = self._wanted, None, None, True
            self._delete_files()
            self.pulse(FORK)
            while self._is_running:
                kind, value = self._reports.readline().split() or ("exit", str(self._template.wait()))
                with self._changed:
                    if kind == "port":
                        self._port = int(value)
                    else:
                        self._status, self._is_running = int(value), False
                    self._changed.notify_all()

    def _kill(self) -> None:
        """Kills the program and whatever it started: all else in the group that the supervisor leads."""
        for pid in set(psutil.pids()) - {0, os.getpid(), self._template.pid}:
            with suppress(OSError):
                if os.getpgid(pid) == os.getpid():
                    os.kill(pid, signal.SIGKILL)

    def _delete_files(self) -> None:
        """Deletes what earlier programs have left."""
        with suppress(OSError):
            for path in set(self._folder.iterdir()) - self._own_files:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
