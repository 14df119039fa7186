"""Hadoop files, for the driver and for its nodes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from streamfit_connectors.filesystems.locations import open_folder

if TYPE_CHECKING:
    from pyspark import SparkContext


class HadoopFiles:
    """The driver's `Files`, through Spark's JVM."""

    def __init__(self, context: SparkContext) -> None:
        self._context = context

    def names(self, location: str) -> list[str]:
        return sorted(open_folder(location, self._context).walk())

    def read(self, location: str, name: str) -> bytes:
        return open_folder(location, self._context).read(name)

    def write(self, location: str, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="streamfit-") as scratch:
            (copy := Path(scratch, "copy")).write_bytes(data)
            open_folder(location, self._context).upload(copy, name)

    def delete(self, location: str, name: str) -> None:
        open_folder(location, self._context).delete(name)
