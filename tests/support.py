import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from streamfit.store.tensor_files import StoredTensors
from streamfit_connectors.filesystems.contract import as_pieces

NODE_MODULES = ("streamfit.cluster.supervisor", "streamfit.worker.server")


def wait_until(condition, timeout=90):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.05 + waited / 50, 0.3))  # asking HDFS or Kafka takes a core from what is being awaited
    return value


def of_living(processes, read):
    """What `read` gives for each process that is still there. Spark and Hadoop run helpers that end at any moment."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process] = read(process)
    return found


def arrays_of(parts):
    """The tensors in parts that are given as bytes or in pieces, with any deltas applied."""
    with tempfile.TemporaryDirectory() as folder:
        return dict(StoredTensors(write_parts(parts, Path(folder))))


def write_parts(parts, folder):
    for name, content in parts.items():
        (folder / name).write_bytes(b"".join(as_pieces(content)))
    return {name: folder / name for name in parts}


def weights_in(record, arrays):
    """In Keras's order."""
    keys = [entry.key for entry in record.layout if entry.role == "weight"]
    return [arrays[key] for key in keys or sorted(key for key in arrays if key.startswith("weight/"))]
