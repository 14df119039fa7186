"""Calls that differed between TensorFlow's releases."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from streamfit.tfos.node.client import written_to


def export_saved_model(model: Any, export_dir: str, is_chief: bool = False) -> None:
    """Every worker calls it, as saving may need them all. Only the chief's copy goes to the local or Hadoop path."""
    with written_to(export_dir) if is_chief else tempfile.TemporaryDirectory(prefix="streamfit-export-") as folder:
        _save(model, str(Path(folder)))


def _save(model: Any, folder: str) -> None:
    import keras
    import tensorflow as tf

    if isinstance(model, keras.Model):
        model.export(folder, verbose=False)
    elif hasattr(model, "save"):  # Keras 2, from tf-keras
        model.save(folder, save_format="tf")
    else:
        tf.saved_model.save(model, folder)


def disable_auto_shard(options: Any) -> None:
    import tensorflow as tf

    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF


def is_gpu_available() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))
