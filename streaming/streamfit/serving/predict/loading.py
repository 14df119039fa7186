"""Loads a bundle in one of Spark's Python workers, and keeps it for the next task."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from streamfit.cluster.scratch import local_disk
from streamfit.ingest.heap import freeze_imports
from streamfit.serving.predict.bundle import Bundle

_KEPT = 2
_loaded: dict[tuple[str, str | None], tuple[Any, tempfile.TemporaryDirectory[str]]] = {}
"""With its folder, as a model may read its assets long after it was loaded."""


def load_model(bundle: Bundle, tags: str | None = None) -> Any:
    if (key := (bundle.digest, tags)) not in _loaded:
        _keep_to_own_gpus()
        import tensorflow as tf

        freeze_imports("scoring")  # before the model, which must be freed when it is replaced
        folder = tempfile.TemporaryDirectory(prefix="streamfit-model-", dir=local_disk())
        bundle.unpack(Path(folder.name))
        _loaded[key] = tf.saved_model.load(folder.name, tags.split(",") if tags else None), folder
        while len(_loaded) > _KEPT:
            _loaded.pop(next(iter(_loaded)))[1].cleanup()
    return _loaded[key][0]


def _keep_to_own_gpus() -> None:
    from pyspark import TaskContext

    if task := TaskContext.get():
        gpus = task.resources().get("gpu")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses) if gpus else ""
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
