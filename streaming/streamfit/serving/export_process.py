"""Writes committed state as a model file. It runs as a process of its own, so the driver loads no TensorFlow."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import sys
import tempfile
import threading
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.features.choosing import kept
from streamfit.learning.binding import bind
from streamfit.learning.id_columns import id_embeddings
from streamfit.learning.models import build_model, check_arguments, create_variables, takes_features
from streamfit.learning.state import ModelState
from streamfit.protocol.errors import StreamfitError
from streamfit.protocol.schema import from_fields
from streamfit.serving.examples import source_types
from streamfit.serving.saved_model import write_saved_model
from streamfit.serving.versions import CARD
from streamfit.store.manifest import ModelRecord
from streamfit.store.tensor_files import StoredTensors


def export(
    builder: Code,
    settings: Settings,
    saved: ModelRecord,
    files: dict[str, Path],
    out: Path,
    card: dict[str, Any],
) -> None:
    function = builder.load(out.parent)
    check_arguments(function, settings)
    features = kept(saved.features, settings) if takes_features(function, settings) else None
    build = partial(build_model, function, settings.model, features)
    model, signature = bind(build(), build, from_fields(saved.fields), settings.model, features)
    create_variables(model, signature)
    ModelState(model, signature, saved.fields, features).load(saved, StoredTensors(files))
    model.optimizer.finalize_variable_values(model.trainable_weights)  # with use_ema, as `fit` ends
    if out.suffix == ".keras":
        model.save(out)
        return
    for layer in id_embeddings(model):
        layer.publish()
    serving = write_saved_model(model, signature, source_types(saved.fields, features), out)
    card = card | {"signature": signature.to_json(), "serving": asdict(serving)}
    (out / CARD).parent.mkdir(exist_ok=True)
    (out / CARD).write_text(json.dumps(card, indent=2))


def _end_with_parent(scratch: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    tempfile.tempdir = sys.argv[1]
    threading.Thread(target=_end_with_parent, args=(Path(sys.argv[1]),), daemon=True).start()
    try:
        export(*pickle.loads(Path(sys.argv[1], "request").read_bytes()))
    except StreamfitError as error:
        Path(sys.argv[1], "refusal").write_text(str(error))
        sys.exit(error.exit_status)
