"""Keep a Keras model learning from a Spark stream, exactly once.

The names in `__all__` are the public interface, with those of `streamfit.layers` and `streamfit.models`. Importing this
package loads neither TensorFlow nor a JVM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamfit.protocol.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    FeedTimeout,
    InputError,
    ModelError,
    StreamfitError,
    Superseded,
)

if TYPE_CHECKING:
    from streamfit.serving.predict.frames import predict
    from streamfit.trainer import Trainer

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "FeedTimeout",
    "InputError",
    "ModelError",
    "StreamfitError",
    "Superseded",
    "Trainer",
    "predict",
]


def __getattr__(name: str) -> Any:
    """Tasks and nodes import this package too, and should not pay for the driver."""
    if name == "Trainer":
        from streamfit.trainer import Trainer

        return Trainer
    if name in ("layers", "models"):
        return import_module(f"streamfit.{name}")
    if name == "predict":
        from streamfit.serving.predict.frames import predict

        return predict
    raise AttributeError(f"module 'streamfit' has no attribute {name!r}")
