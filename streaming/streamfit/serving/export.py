"""Exports the committed model."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamfit.cluster.halt import Halt
from streamfit.config.code import Code
from streamfit.config.lineup import Lineup
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import Settings
from streamfit.protocol.disks import DRIVER_SCRATCH
from streamfit.protocol.errors import CheckpointError, ClusterError, ConfigError, ModelError
from streamfit.serving.versions import card_of
from streamfit.store.manifest import Manifest, ModelRecord
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder


def export_model(store: Store, lineup: Lineup, folder: Folder, name: str, challenger: str | None = None) -> int:
    """Exports the champion or that challenger, and returns the commit's number. No reader sees half a model."""

    def export(head: Manifest) -> None:
        if not head.model:
            raise ConfigError(f"Nothing has been trained under {store.root.uri} yet, so there is no model to export.")
        head = head.with_champion(challenger or head.name)
        builder, settings = (spec := lineup.spec(head.name)).builder, spec.settings
        as_keras = name.endswith(".keras")
        if not as_keras and folder.info(name) is not None and _holds_anything(folder, name):
            raise ConfigError(
                f"{folder.uri}/{name} exists. A SavedModel needs a new directory; a .keras file is replaced."
            )
        with exported(head.model, store.parts(head), builder, settings, card_of(head), as_keras=as_keras) as out:
            try:
                folder.upload(out, name)
            except OSError as error:
                raise CheckpointError(f"The model could not be written to {folder.uri}/{name}: {error}") from None

    return store.latest(export).sequence


@contextmanager
def exported(
    model: ModelRecord | None,
    parts: Mapping[str, Iterable[bytes]],
    builder: Code,
    settings: Settings,
    card: Mapping[str, Any],
    *,
    as_keras: bool = False,
    halt: Halt | None = None,
) -> Iterator[Path]:
    """Yields the exported model on the local disk, for as long as the block lasts."""
    assert model is not None
    with DRIVER_SCRATCH.writing(tempfile.gettempdir()):
        folder = tempfile.TemporaryDirectory(prefix="streamfit-export-")
    with folder as scratch:
        out = Path(scratch, "model.keras" if as_keras else "model")
        files = {name: Path(scratch, f"{name}.safetensors") for name in parts}
        for name, pieces in parts.items():
            for piece in pieces:  # outside the block, so that an error in reading is not blamed on this disk
                with DRIVER_SCRATCH.writing(tempfile.gettempdir()), files[name].open("ab") as file:
                    file.write(piece)
        request = (builder, settings, model, files, out, card)
        try:
            with DRIVER_SCRATCH.writing(tempfile.gettempdir()):
                Path(scratch, "request").write_bytes(pickle.dumps(request))
                _run(Path(scratch), settings.cluster.stall_timeout, halt or Halt())
        except ModelError:
            # A full disk may have been the cause.
            DRIVER_SCRATCH.require_room(Path(tempfile.gettempdir()), files["model"].stat().st_size)
            raise
        yield out


def _holds_anything(folder: Folder, name: str) -> bool:
    try:
        return bool(folder.names(name))
    except NotADirectoryError:
        return True


def _run(scratch: Path, timeout: float, halt: Halt) -> None:
    """Runs the export process. That clears `scratch` away if its stdin closes, as when the driver is killed."""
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
