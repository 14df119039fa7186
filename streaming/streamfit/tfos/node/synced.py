"""Local directories that stand in for Hadoop paths."""

from __future__ import annotations

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from streamfit.tfos.node.client import DriverClient, Files, files_under, is_hadoop, local_form

log = logging.getLogger("streamfit")
SYNC_SECONDS = 5.0
_QUIET_SECONDS = 1.0
Stamps = dict[str, tuple[int, int]]
"""The date and size of each file."""


class SyncedFolder:
    """A local copy of a Hadoop folder. Only this node's changes go back, so nodes can write other files there."""

    def __init__(self, files: Files, location: str, local: Path) -> None:
        self._files = files
        self._location = location
        self._lock = threading.Lock()
        self.local = local
        for name in files.names(location):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            (local / name).write_bytes(files.read(location, name))
        self._sent = self._stamps()

    def sync(self, quiet_seconds: float = 0) -> None:
        """Sends nothing unless the directory stays unchanged for `quiet_seconds`, as it does not in mid-checkpoint."""
        with self._lock, tempfile.TemporaryDirectory(dir=self.local.parent) as scratch:
            if (stamps := self._stamps()) == self._sent:
                return
            # Oldest first, since a checkpoint's index is written after its data.
            changed = sorted((name for name in stamps if stamps[name] != self._sent.get(name)), key=stamps.__getitem__)
            copies = {}
            for number, name in enumerate(changed):
                with suppress(FileNotFoundError):
                    copies[name] = shutil.copyfile(self.local / name, Path(scratch, str(number)))
            time.sleep(quiet_seconds)
            if quiet_seconds and _without_logs(self._stamps()) != _without_logs(stamps):
                return
            for name, copy in copies.items():
                self._files.write(self._location, name, copy.read_bytes())
                self._sent[name] = stamps[name]
            for name in self._sent.keys() - stamps.keys():
                self._files.delete(self._location, name)
                del self._sent[name]

    def _stamps(self) -> Stamps:
        while True:
            with suppress(FileNotFoundError):  # it was removed between the listing and the look
                found = {name: file.stat() for name, file in files_under(self.local).items()}
                return {name: (each.st_mtime_ns, each.st_size) for name, each in found.items()}


def _without_logs(stamps: Stamps) -> Stamps:
    """A log is never quiet, and any start of one is of use."""
    return {name: stamp for name, stamp in stamps.items() if "tfevents" not in name and not name.endswith(".log")}


class SyncedFolders:
    """A node's synced folders, each of which a thread keeps up to date."""

    def __init__(self, driver: Callable[[], DriverClient]) -> None:
        self._driver = driver
        self._folders: dict[str, SyncedFolder] = {}

    def open(self, location: str) -> Path:
        if not is_hadoop(location):
            local_form(location).mkdir(parents=True, exist_ok=True)
            return local_form(location)
        location = location.rstrip("/")
        if location not in self._folders:
            driver = self._driver()
            folder = SyncedFolder(driver, location, Path(tempfile.mkdtemp(prefix="synced-", dir=driver.scratch)))
            self._folders[location] = folder
            threading.Thread(target=_keep_synced, args=(folder,), daemon=True).start()
        return self._folders[location].local

    def sync(self) -> None:
        for folder in list(self._folders.values()):
            folder.sync()


def _keep_synced(folder: SyncedFolder) -> None:
    while True:
        time.sleep(SYNC_SECONDS)
        try:
            folder.sync(_QUIET_SECONDS)
        except OSError as error:
            log.warning("%s It will be tried again.", error)
