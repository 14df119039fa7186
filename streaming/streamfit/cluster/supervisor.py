"""Holds the driver's lease and watches the executor, apart from the program so that it can kill a frozen one."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from streamfit.cluster.logs import NodeLog, log_tail
from streamfit.cluster.node_config import LEASE_SECONDS, NodeConfig, announce_port
from streamfit.cluster.programs import Programs
from streamfit.cluster.transport import Handlers, Server
from streamfit.protocol.messages import ProgramExit, RenewLease, StartProgram, StopNode


class Supervisor:
    """Runs a node's programs, and ends the node when told to or when the driver or the executor has gone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = NodeConfig.read(folder)
        self._expires = time.monotonic() + self._config.first_lease
        self._stopped = threading.Event()
        self._executor = psutil.Process(pid) if (pid := self._config.executor_pid) else None
        self._log = NodeLog(folder, self._config.echo)
        self._programs = Programs(folder)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._stopped.set())
        handlers: Handlers = {StartProgram: self._start, RenewLease: self._renew, StopNode: self._stop}
        server = Server(self._config.host, self._config.token, handlers)
        announce_port(self._folder, server.port)
        while not self._stopped.wait(0.5) and time.monotonic() < self._expires and self._executor_lives():
            self._log.trim()
            self._programs.pulse()
        self._clear_away()
        threading.Thread(target=server.shutdown, daemon=True).start()
        time.sleep(0.1)  # lets the reply to StopNode leave

    def _start(self, request: StartProgram) -> int | None:
        return self._programs.start(request.number)

    def _renew(self, request: RenewLease) -> ProgramExit | None:
        self._expires = time.monotonic() + LEASE_SECONDS
        status = self._programs.exit_status(request.number)
        return None if status is None else ProgramExit(status, log_tail(self._folder))

    def _stop(self, _: StopNode) -> None:
        self._clear_away()
        self._stopped.set()

    def _clear_away(self) -> None:
        self._programs.end()
        self._log.flush()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _executor_lives(self) -> bool:
        try:
            executor = self._executor
            return executor is None or (executor.is_running() and executor.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False


def main() -> None:
    folder = Path(sys.argv[1])
    if os.getsid(0) != os.getpid():
        sys.exit("A node ends by killing its process group, so it must be started in a session of its own.")
    try:
        Supervisor(folder).run()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os.killpg(os.getpid(), signal.SIGKILL)  # this node's own session, with whatever the program started


if __name__ == "__main__":
    main()
