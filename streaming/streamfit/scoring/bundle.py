"""A SavedModel's files, read by the driver and carried to the executors."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from streamfit.errors import ConfigError
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder

if TYPE_CHECKING:
    from pyspark import SparkContext

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes] = field(repr=False)
    digest: str

    @classmethod
    def read(cls, folder: Folder) -> Bundle:
        """Only what TensorFlow loads, as checkpoints and logs may lie beside it."""
        names = sorted(name for name in folder.walk() if name in _GRAPHS or name.startswith(("variables/", "assets/")))
        if not set(_GRAPHS) & set(names):
            raise ConfigError(f"There is no SavedModel at {folder.uri}: it has no saved_model.pb.")
        files = {name: folder.read(name) for name in names}
        return cls(
            files, hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in files.values())).hexdigest()
        )

    def unpack(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def fetch_bundle(location: str, context: SparkContext) -> Bundle:
    """A path with no scheme is local if it exists there, and otherwise on the default file system."""
    return Bundle.read(
        open_folder(f"file:{Path(location).absolute()}" if Path(location).is_dir() else location, context)
    )
