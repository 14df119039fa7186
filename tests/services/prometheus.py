"""A real Prometheus on loopback."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, Self

from tests.services.debian import unpacked
from tests.services.process import LOOPBACK, free_ports
from tests.support import wait_until


def program(name: str) -> str:
    """`prometheus` or `promtool`. Debian moved the second to a package of its own after version 12."""
    if found := shutil.which(name):
        return found
    file = unpacked("prometheus", "put prometheus and promtool on the path") / "usr" / "bin" / name
    return str(file if file.exists() else unpacked(name, f"put {name} on the path") / "usr" / "bin" / name)


class Prometheus:
    def __init__(self, config: Path) -> None:
        self._config = config
        self._address = f"{LOOPBACK}:{free_ports(1)[0]}"

    def __enter__(self) -> Self:
        options = [f"--config.file={self._config}", f"--web.listen-address={self._address}"]
        options.append(f"--storage.tsdb.path={self._config.with_name('data')}")
        with self._config.with_name("prometheus.log").open("wb") as log:
            self._process = subprocess.Popen([program("prometheus"), *options], stdout=log, stderr=log)
        try:
            wait_until(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def ask(self, path: str, **parameters: str) -> Any:
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
            return json.load(reply)["data"]

    def _is_ready(self) -> bool:
        try:
            return bool(self.ask("query", query="1"))
        except OSError:
            return False
