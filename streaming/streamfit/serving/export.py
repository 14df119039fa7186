"""Exports the committed model."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamfit.cluster.halt import Halt
from streamfit.config.code import Code
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import Settings
from streamfit.protocol.disks import DRIVER_SCRATCH
from streamfit.protocol.errors import CheckpointError, ClusterError, ConfigError, ModelError
from streamfit.serving.versions import card_of
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder


def export_model(store: Store, builder: Code, settings: Settings, folder: Folder, name: str) -> int:
    """Returns the commit that was exported. A reader of `name` never sees half a model."""
    head, parts = store.latest()
    if not head.model:
        raise ConfigError(f"Nothing has been trained under {store.root.uri} yet, so there is no model to export.")
    if not name.endswith(".keras") and folder.info(name) is not None and _holds_anything(folder, name):
        raise ConfigError(f"{folder.uri}/{name} exists. A SavedModel needs a new directory; a .keras file is replaced.")
    with exported(head, parts, builder, settings, card_of(head), as_keras=name.endswith(".keras")) as out:
        try:
            folder.upload(out, name)
        except OSError as error:
            raise CheckpointError(f"The model could not be written to {folder.uri}/{name}: {error}") from None
    return head.sequence


@contextmanager
def exported(
    head: Manifest,
    parts: Mapping[str, bytes],
    builder: Code,
    settings: Settings,
    card: Mapping[str, Any],
    *,
    as_keras: bool = False,
    halt: Halt | None = None,
) -> Iterator[Path]:
    """The commit's model on the local disk, for as long as the block lasts."""
    assert head.model is not None
    with DRIVER_SCRATCH.writing(tempfile.gettempdir()):
        folder = tempfile.TemporaryDirectory(prefix="streamfit-export-")
    with folder as scratch:
        out = Path(scratch, "model.keras" if as_keras else "model")
        request = {"builder": builder, "settings": settings.model, "parts": parts, "out": out, "card": card}
        request |= {"fields": head.model.fields, "fingerprint": head.model.fingerprint}
        try:
            with DRIVER_SCRATCH.writing(tempfile.gettempdir()):
                Path(scratch, "request").write_bytes(pickle.dumps(request))
                _run(Path(scratch), settings.cluster.stall_timeout, halt or Halt())
        except ModelError:
            DRIVER_SCRATCH.require_room(Path(tempfile.gettempdir()), len(parts["model"]))  # or the disk was the cause
            raise
        yield out


def _holds_anything(folder: Folder, name: str) -> bool:
    try:
        return bool(folder.names(name))
    except NotADirectoryError:
        return True


def _run(scratch: Path, timeout: float, halt: Halt) -> None:
    """The process clears `scratch` away if its stdin closes, as it does when the driver is killed."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    command = [sys.executable, "-P", "-m", "streamfit.serving.export_process", str(scratch)]
    deadline = time.monotonic() + timeout
    with (
        (scratch / "log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise ClusterError(f"The export took over {spell_duration(timeout)} (`stall_timeout`).")
                halt.forced.wait(0.05)
                halt.raise_if_forced()
        finally:
            process.kill()
    if (refusal := scratch / "refusal").exists():
        raise (ConfigError if process.returncode == ConfigError.exit_status else ModelError)(refusal.read_text())
    if process.returncode:
        before, start, rest = (scratch / "log").read_text(errors="replace").partition("Traceback")
        kind = ClusterError if process.returncode < 0 else ModelError  # a kill for lack of memory may not recur
        raise kind(f"The export failed with status {process.returncode}: {start + rest or before[-3000:]}")
