import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa

from streamfit.features.choosing import Chooser
from streamfit.features.profile import profiles_of, surveyed_columns
from streamfit.store.tensor_files import StoredTensors
from streamfit_connectors.filesystems.contract import as_pieces
from streamfit_connectors.records.conform import conform_objects
from streamfit_connectors.records.infer import infer_objects

NODE_MODULES = ("streamfit.cluster.supervisor", "streamfit.worker.template")


def wait_until(condition, timeout=90):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.05 + waited / 50, 0.3))  # asking HDFS or Kafka takes a core from what is being awaited
    return value


class NodeProcesses(NamedTuple):
    supervisor: psutil.Process
    template: psutil.Process
    program: psutil.Process


def processes_of(node):
    (template,) = (supervisor := psutil.Process(node.pid)).children()
    return NodeProcesses(supervisor, template, *template.children())


def are_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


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


def chosen_features(records, settings, previous=None):
    """What the driver would choose for a first batch of these dictionaries."""
    fields = infer_objects(records)
    rows = pa.Table.from_batches([conform_objects(records, surveyed_columns(fields)).rows])
    return Chooser(settings, fields, previous).choose(profiles_of(fields, rows))
