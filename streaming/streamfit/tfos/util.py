"""Small helpers that programs borrowed from TensorFlowOnSpark."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from streamfit.cluster.addresses import own_address
from streamfit.tfos import gpu_info


def single_node_env(num_gpus: int = 1, worker_index: int = -1, nodes: Sequence[str] = ()) -> None:
    """Chooses this process's GPUs. `nodes` are all workers' addresses, which show who shares this host."""
    from pyspark import TaskContext

    task = TaskContext.get()
    if task and (assigned := task.resources().get("gpu")):
        chosen = ",".join(assigned.addresses)
    elif num_gpus > 0 and gpu_info.is_gpu_available():
        hosts = [node.rpartition(":")[0] or node for node in nodes]
        neighbour = hosts[:worker_index].count(hosts[worker_index]) if hosts and worker_index >= 0 else worker_index
        chosen = str(gpu_info.get_gpus(num_gpus, neighbour))
    else:
        chosen = ""
    os.environ["CUDA_VISIBLE_DEVICES"] = chosen


def get_ip_address() -> str:
    """It contacts no other host."""
    return own_address(os.environ.get("SPARK_LOCAL_IP") or socket.gethostname(), None)


def find_in_path(path: str, file: str) -> str | bool:
    return next((str(found) for folder in path.split(os.pathsep) if (found := Path(folder, file)).is_file()), False)
