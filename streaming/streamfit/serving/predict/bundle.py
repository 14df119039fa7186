"""A SavedModel's files, read by the driver and carried to the executors."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamfit.protocol.errors import ConfigError
from streamfit.serving.versions import CARD, Versions
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder

if TYPE_CHECKING:
    from pyspark import SparkContext

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")


@dataclass(frozen=True)
class Bundle:
    """The files of one SavedModel, in memory."""

    files: dict[str, bytes] = field(repr=False)
    digest: str
    version: int | None = None

    @classmethod
    def read(cls, folder: Folder, version: int | None = None) -> Bundle:
        """Reads only the files that scoring needs, as checkpoints and logs may lie beside them."""
        names = sorted(
            each for each in folder.walk() if each in (*_GRAPHS, CARD) or each.startswith(("variables/", "assets/"))
        )
        if not set(_GRAPHS) & set(names):
            raise ConfigError(f"There is no SavedModel at {folder.uri}: it has no saved_model.pb.")
        files = {name: folder.read(name) for name in names}
        hashes = b"".join(hashlib.sha256(data).digest() for data in files.values())
        return cls(files, hashlib.sha256(hashes).hexdigest(), version)

    @property
    def card(self) -> dict[str, Any]:
        """What streamfit recorded when it exported the model. Empty for any other model."""
        return json.loads(self.files.get(CARD, b"{}"))

    def unpack(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


class ModelPath:
    """One SavedModel, or a directory of numbered ones. With no scheme it is local if it exists there."""

    def __init__(self, location: str, context: SparkContext) -> None:
        if location.endswith(".keras"):
            raise ConfigError(f"{location} is a Keras file. Scoring needs a SavedModel: export to a directory.")
        self._context = context
        self._folder = open_folder(
            f"file:{Path(location).absolute()}" if Path(location).is_dir() else location, context
        )
        self._bundle: Bundle | None = None

    def latest(self) -> Bundle:
        """Returns the highest version. Its files are read only once."""
        folder, versions = self._folder, Versions(self._folder).names()
        if not versions or folder.info(_GRAPHS[0]):
            own_name = folder.uri.rpartition("/")[2]
            self._bundle = self._bundle or Bundle.read(
                folder, int(own_name) if re.fullmatch("[0-9]{1,18}", own_name) else None
            )
        elif not self._bundle or self._bundle.version != max(versions):
            highest = max(versions)
            self._bundle = Bundle.read(open_folder(f"{folder.uri}/{versions[highest]}", self._context), highest)
        return self._bundle
