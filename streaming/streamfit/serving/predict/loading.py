"""Loads a bundle in one of Spark's Python workers, for `predict` and `TFModel`. The driver loads no TensorFlow."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from streamfit.cluster.scratch import local_disk
from streamfit.ingest.heap import freeze_imports
from streamfit.protocol.errors import ConfigError
from streamfit.serving.predict.bundle import Bundle

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")
_KEPT = 2
_loaded: dict[tuple[str, str | None], tuple[Any, tempfile.TemporaryDirectory[str]]] = {}
"""Models kept for the next task. Each has its folder, as it may read its assets long after it was loaded."""


def ask_executor(context: SparkContext, describe: Callable[[], T], model_name: str) -> T:
    """Runs `describe` in one task. Its ConfigError is raised here, with the model's name."""

    def run(_: object) -> T | ConfigError:
        try:
            return describe()
        except ConfigError as error:
            return error

    (answer,) = context.parallelize([0], 1).map(run).collect()
    if isinstance(answer, ConfigError):
        raise ConfigError(f"{model_name}: {answer}")
    return answer


def load_signature(bundle: Bundle, key: str, tags: str | None = None, preferred: Sequence[str] = ()) -> Any:
    """Returns the signature `key`, which must exist, or in its place the first of `preferred` that the model has."""
    signatures = _load_model(bundle, tags).signatures
    if key not in signatures:
        raise ConfigError(f"it has no signature {key!r}, only {', '.join(signatures) or 'none'}.")
    return signatures[next(each for each in (*preferred, key) if each in signatures)]


def _load_model(bundle: Bundle, tags: str | None) -> Any:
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
