"""A real Spark standalone cluster on loopback, whose executors have one core each."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from streamfit_connectors.spark.installation import spark_home
from tests.services.process import LIGHT_JVM, LOOPBACK, accepts_connections, free_ports
from tests.support import NODE_MODULES, of_living, wait_until


class Standalone:
    """One worker with `cores` cores. Its `gpus` exist only in the output of a discovery script."""

    def __init__(self, directory: Path, cores: int = 3, gpus: int = 2) -> None:
        self._directory = directory
        self._cores = cores
        self._port, self._web_port = free_ports(2)
        self.url = f"spark://{LOOPBACK}:{self._port}"
        self._daemons: list[subprocess.Popen[bytes]] = []
        script = directory / "gpus.sh"
        script.write_text(
            f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': list(map(str, range(gpus)))})}'\n"
        )
        script.chmod(0o755)
        (directory / "spark.conf").write_text(
            f"spark.worker.resource.gpu.amount {gpus}\n"
            f"spark.worker.resource.gpu.discoveryScript {script}\n"
            "spark.master.rest.enabled false\n"
        )

    def conf(self, executors: int, **more: Any) -> dict[str, Any]:
        return {
            "spark.master": self.url,
            "spark.driver.host": LOOPBACK,
            "spark.driver.bindAddress": LOOPBACK,
            "spark.executor.cores": 1,
            "spark.executor.memory": "600m",
            "spark.executor.extraJavaOptions": LIGHT_JVM,
            "spark.cores.max": executors,
        } | more

    def __enter__(self) -> Self:
        try:
            self._daemon("master.Master", "--port", str(self._port), "--webui-port", str(self._web_port))
            wait_until(lambda: accepts_connections(self._web_port))
            resources = ["--cores", str(self._cores), "--memory", "6g", "--work-dir", str(self._directory / "work")]
            self._daemon("worker.Worker", "--webui-port", "0", *resources, self.url)
            wait_until(self._has_worker)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in reversed(self._daemons):
            with suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)  # the group that we started, with the worker's executors
            daemon.wait()

    @property
    def worker_pid(self) -> int:
        return self._daemons[1].pid

    def executors(self) -> list[psutil.Process]:
        names = of_living(psutil.Process(self.worker_pid).children(), psutil.Process.name)
        return [child for child, name in names.items() if name == "java"]

    def executor_of(self, node: psutil.Process) -> psutil.Process:
        """A node inherits its executor's working directory, and keeps it as an orphan."""
        (executor,) = (
            each for each, cwd in of_living(self.executors(), psutil.Process.cwd).items() if cwd == node.cwd()
        )
        return executor

    def nodes(self) -> list[psutil.Process]:
        """Known by their folders, since a node is orphaned when Spark reaps the Python worker that started it."""
        commands = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
        return [
            process
            for process, words in commands
            if any(word in NODE_MODULES for word in words)
            and any(word.startswith(f"{self._directory}/local/") for word in words)
        ]

    def executor_logs(self) -> str:
        return "".join(file.read_text(errors="replace") for file in self._directory.glob("work/*/*/stderr"))

    def report(self) -> dict[str, Any]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{LOOPBACK}:{self._web_port}/json/", timeout=30) as reply:
            return json.load(reply)

    def _has_worker(self) -> bool:
        try:
            return bool(self.report()["aliveworkers"])
        except (OSError, ValueError):  # the master answers with a page of text while it starts
            return False

    def _daemon(self, name: str, *arguments: str) -> None:
        environment = os.environ | {
            "SPARK_HOME": str(spark_home()),
            "SPARK_LOCAL_IP": LOOPBACK,
            "SPARK_LOCAL_DIRS": str(self._directory / "local"),
            "SPARK_DAEMON_JAVA_OPTS": LIGHT_JVM,
            "SPARK_DAEMON_MEMORY": "256m",
            "PYSPARK_PYTHON": sys.executable,
            "PYTHONPATH": str(Path(__file__).parents[2]),  # nodes import the tests' builders
        }
        command = [spark_home() / "bin" / "spark-class", f"org.apache.spark.deploy.{name}", "--host", LOOPBACK]
        command += ["--properties-file", self._directory / "spark.conf", *arguments]
        with (self._directory / f"{name}.log").open("ab") as log:
            self._daemons.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            )
