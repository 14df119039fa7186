"""The peak memory of the driver's processes with a 1 GiB table, through a start, commits, a restart and repairs."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

from benchmarks.pages import Result, table
from tests.integration.harness import Job, Run, drop, id_csv
from tests.services import Hdfs

_BUILDER = "from benchmarks.snapshots import table\n\n\ndef build():\n    return table({}, 'sgd')\n"


def peaks(command: Run) -> tuple[int, int]:
    """Waits for the command, and gives the highest resident MB that Linux noted for its Python and for its JVM."""
    python, found = psutil.Process(command.process.pid), [0, 0]
    while command.process.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in (python, *(each for each in python.children() if each.name() == "java")):
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    found[process is not python] = int(peak[1]) >> 10
        time.sleep(0.05)
    command.finish()
    return found[0], found[1]


def measure(place: str, folder: Path, checkpoint: str, megabytes: int) -> Iterator[list[str]]:
    with Job(folder, "model:build", source={"max_files_per_batch": 1}, checkpoint={"path": checkpoint}) as job:
        (folder / "model.py").write_text(_BUILDER.format(megabytes))
        for title, files, arguments in (
            ("A start, a full commit and two deltas", "abc", ["train", "--until-idle"]),
            ("A restart from those, and a delta", "d", ["train", "--until-idle"]),
            ("`rollback`", "", ["rollback", "--to", "2"]),
            ("`check`", "", ["check"]),
        ):
            for name in files:
                drop(job.drops, f"{name}.csv", id_csv(range(ord(name), 1000)))
            python, jvm = peaks(job.start(*arguments))
            yield [place, title, f"{python:,}", f"{jvm or 'none'}"]


def run(_: SparkSession, folder: Path, __: int, megabytes: int = 1024) -> Result:
    rows = list(measure("A local disk", folder / "local", "checkpoint", megabytes))
    (folder / "server").mkdir()
    with Hdfs(folder / "server") as hdfs:
        rows += measure("HDFS", folder / "hdfs", f"{hdfs.uri}/checkpoint", megabytes)
    return Result([table(["Checkpoint on", "Command", "Python, MB", "JVM, MB"], rows)])
