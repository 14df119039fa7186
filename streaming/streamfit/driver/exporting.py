"""Exports the committed model."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from streamfit.checkpoints.store import Store
from streamfit.config.code import Code
from streamfit.config.quantities import spell_duration
from streamfit.config.settings import Settings
from streamfit.errors import CheckpointError, ConfigError, ModelError
from streamfit_connectors.filesystems.contract import Folder


def export_model(store: Store, builder: Code, settings: Settings, folder: Folder, name: str) -> int:
    """Returns the commit that was exported. A reader of `name` never sees half a model."""
    head, parts = store.latest()
    if not head.model:
        raise ConfigError(f"Nothing has been trained under {store.root.uri} yet, so there is no model to export.")
    if not name.endswith(".keras") and folder.info(name) is not None and _holds_anything(folder, name):
        raise ConfigError(f"{folder.uri}/{name} exists. A SavedModel needs a new directory; a .keras file is replaced.")
    with tempfile.TemporaryDirectory(prefix="streamfit-export-") as scratch:
        out = Path(scratch, "model.keras" if name.endswith(".keras") else "model")
        request = {"builder": builder, "settings": settings.model, "parts": parts, "out": out}
        request |= {"fields": head.model.fields, "fingerprint": head.model.fingerprint}
        _run(pickle.dumps(request), Path(scratch, "refusal"), settings.cluster.stall_timeout)
        try:
            folder.upload(out, name)
        except OSError as error:
            raise CheckpointError(f"The model could not be written to {folder.uri}/{name}: {error}") from None
    return head.sequence


def _holds_anything(folder: Folder, name: str) -> bool:
    try:
        return bool(folder.names(name))
    except NotADirectoryError:
        return True


def _run(request: bytes, refusal: Path, timeout: float) -> None:
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    command = [sys.executable, "-P", "-m", "streamfit.learning.export", str(refusal)]
    try:
        done = subprocess.run(command, input=request, capture_output=True, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ModelError(f"The export took over {spell_duration(timeout)} (`stall_timeout`).") from None
    if refusal.exists():
        raise (ConfigError if done.returncode == ConfigError.exit_status else ModelError)(refusal.read_text())
    if done.returncode:
        before, start, rest = done.stderr.decode(errors="replace").partition("Traceback")
        raise ModelError(f"The export failed: {start + rest or before[-3000:]}")
