"""`make large-file`: one CSV file of over 2 GB, on the local disk and on HDFS, with executors of 1 GB."""

import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from streamfit.cli.session import spark_session
from streamfit_connectors.filesystems.locations import open_folder
from tests.integration.harness import Job
from tests.services import Hdfs, Standalone, fashion
from tests.support import NODE_MODULES

COPIES = 17
ALLOWED_MB = {"executor JVM": 1400, "task": 600, "node": 1500, "driver": 400}
UPLOADER = {"spark.master": "local[1]", "spark.ui.enabled": "false", "spark.driver.bindAddress": "127.0.0.1"}


def kind_of(process):
    command = " ".join(process.cmdline())
    is_node = any(module in command for module in NODE_MODULES)
    return "executor JVM" if process.name() == "java" else "node" if is_node else "task"


def train(folder, standalone, path):
    """Returns the most memory that one process of each kind held."""
    sections = {
        "model": {"label": "label", "batch_size": 512},
        "source": {"path": path, "columns": ["label", "pixels[784]"]},
        "cluster": {"workers": 2},
        "spark": standalone.conf(2, **{"spark.executor.memory": "1g"}),
    }
    peaks = Counter()
    with Job(folder, "tests.models:fashion", **sections) as job:
        run = job.start("train", "--until-idle")
        while run.process.poll() is None:
            with suppress(psutil.Error):
                peaks |= {"driver": psutil.Process(run.process.pid).memory_info().rss >> 20}
                for process in {*psutil.Process(standalone.worker_pid).children(recursive=True), *standalone.nodes()}:
                    peaks |= {kind_of(process): process.memory_info().rss >> 20}
            time.sleep(0.25)
        print(run.finish().splitlines()[1])
        rows = job.status()["rows"]
    assert rows["trained"] == rows["read"] == 60_000 * COPIES, rows
    return peaks


def main():
    with tempfile.TemporaryDirectory(prefix="streamfit-large-") as name:
        folder = Path(name)
        (folder / "drops").mkdir()
        text = "".join(fashion.csv_lines(*fashion.load("train"))).encode()
        with (folder / "drops" / "large.csv").open("wb") as file:
            file.writelines([text] * COPIES)
        print(f"{len(text) * COPIES / 2**30:.2f} GiB, {60_000 * COPIES:,} rows", flush=True)
        with Standalone(folder) as standalone, Hdfs(folder / "hdfs") as hdfs:
            with spark_session(UPLOADER, verbose=False) as spark:
                open_folder(hdfs.uri, spark.sparkContext).upload(folder / "drops", "drops")
            for place, path in {"local": str(folder / "drops"), "HDFS": f"{hdfs.uri}/drops"}.items():
                peaks = train(folder / place, standalone, path)
                print(f"{place}: peak MB of one {', '.join(f'{kind} {size}' for kind, size in peaks.items())}")
                if over := [kind for kind, size in peaks.items() if size > ALLOWED_MB[kind]]:
                    sys.exit(f"Too much memory: {', '.join(over)}")


if __name__ == "__main__":
    main()
