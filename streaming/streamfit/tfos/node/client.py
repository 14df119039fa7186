"""A node's way to Hadoop files, which is through the driver."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from streamfit.cluster.transport import Client, Peer, WireError, reason_for
from streamfit.protocol.errors import ConfigError, StreamfitError
from streamfit.protocol.messages import Timeout
from streamfit.tfos.messages import DeleteFile, ListFiles, ReadFile, WriteFile
from streamfit_connectors.filesystems.local import LocalFolder


class Files(Protocol):
    """Hadoop files, by a folder's location with its scheme and a name within it. Failures are OSErrors."""

    def names(self, location: str) -> list[str]: ...

    def read(self, location: str, name: str) -> bytes: ...

    def write(self, location: str, name: str, data: bytes) -> None: ...

    def delete(self, location: str, name: str) -> None: ...


class DriverClient:
    """A node's `Files`, which the driver reads and writes for it."""

    def __init__(self, driver: Peer, scratch: Path, timeout: float) -> None:
        self._driver = Client(driver, {Timeout.NETWORK: timeout})
        self.scratch = scratch

    def names(self, location: str) -> list[str]:
        with _as_os_error(location):
            return self._driver.call(ListFiles(location))

    def read(self, location: str, name: str) -> bytes:
        with _as_os_error(f"{location}/{name}"):
            return self._driver.read(ReadFile(location, name))

    def write(self, location: str, name: str, data: bytes) -> None:
        with _as_os_error(f"{location}/{name}"):
            self._driver.upload(WriteFile(location, name), [data])

    def delete(self, location: str, name: str) -> None:
        with _as_os_error(f"{location}/{name}"):
            self._driver.call(DeleteFile(location, name))


_client: DriverClient | None = None


def connect(driver: Peer, scratch: Path, timeout: float) -> None:
    """A process is one node, and `compat.export_saved_model` is given no `ctx` to find the driver by."""
    global _client
    _client = DriverClient(driver, scratch, timeout)


def current_client() -> DriverClient:
    if _client is None:
        raise ConfigError("Hadoop paths can be reached only from a function that TFCluster or TFParallel runs.")
    return _client


def files_of_this_process() -> Files:
    if _client:
        return _client
    from pyspark import SparkContext

    from streamfit.tfos.driver.files import HadoopFiles

    context: Any = SparkContext._active_spark_context
    return HadoopFiles(context) if context else current_client()


def files_under(folder: Path) -> Mapping[str, Path]:
    return {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}


def is_hadoop(location: str) -> bool:
    return bool(re.match(r"(?!file:)[A-Za-z][A-Za-z0-9+.-]*:/", location))


def local_form(location: str) -> Path:
    """As TensorFlow reads it: with no scheme, a path is local."""
    return Path(re.sub(r"^file:(//)?", "", location))


@contextmanager
def written_to(location: str) -> Iterator[Path]:
    """Gives a new local folder to save a model in, and then copies it. Readers know a model by its .pb file."""
    with tempfile.TemporaryDirectory(prefix="streamfit-export-") as scratch:
        yield (folder := Path(scratch, "model"))
        for name, file in sorted(files_under(folder).items(), key=lambda each: each[0] == "saved_model.pb"):
            if is_hadoop(str(location)):
                files_of_this_process().write(str(location), name, file.read_bytes())
            else:
                LocalFolder(local_form(str(location))).upload(file, name)


@contextmanager
def _as_os_error(place: str) -> Iterator[None]:
    try:
        yield
    except (StreamfitError, *WireError) as error:
        raise OSError(f"The driver could not reach {place}: {reason_for(error)}") from None
