"""Starts TensorBoard beside the lead worker. It ends with the node's session."""

from __future__ import annotations

import importlib.util
import os
import socket
import subprocess
import sys
import time

from streamfit.cluster.addresses import reserve_port
from streamfit.protocol.errors import ClusterError, ConfigError
from streamfit.tfos.messages import TensorBoard


def start_tensorboard(host: str, log_dir: str, timeout: float) -> TensorBoard:
    if importlib.util.find_spec("tensorboard") is None:
        raise ConfigError(f"TensorBoard is not installed on {host}. Install streamfit[tensorboard] for the executors.")
    with reserve_port(host, int(os.environ.get("TENSORBOARD_PORT", 0))) as reserved:
        port = reserved.getsockname()[1]
    options = [f"--logdir={log_dir}", f"--host={host}", f"--port={port}", "--load_fast=false"]
    process = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stdin=subprocess.DEVNULL)
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), 1).close()
        except OSError:
            time.sleep(0.1)
        else:
            return TensorBoard(process.pid, port)
    late = " within `reservation_timeout`" if process.poll() is None else ""
    raise ClusterError(f"TensorBoard did not open port {port}{late}. The executor's stderr has its output.")
