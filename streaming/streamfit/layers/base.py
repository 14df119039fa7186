"""What streamfit's layers share."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras

from streamfit.protocol.features import Features

Tensor: TypeAlias = Any
Start: TypeAlias = Mapping[str, Sequence[float]] | None
"""For some columns, the mean and the standard deviation to begin with."""
serializable = keras.saving.register_keras_serializable("streamfit")


def layer_name(prefix: str, column: str) -> str:
    """A name that TensorFlow accepts, and that differs for each column."""
    plain = re.sub(r"[^A-Za-z0-9_.]", "_", column)
    return f"{prefix}_{plain}" + f"_{zlib.crc32(column.encode()):x}" * (plain != column)


class Configured(keras.Layer):
    """A layer whose config is its constructor's arguments. It casts no input, as that would round ids and times."""

    def __init__(self, arguments: Mapping[str, Any], **keywords: Any) -> None:
        super().__init__(**{"dtype": "float32", "autocast": False} | keywords)
        self.__dict__["arguments"] = arguments  # out of the sight of Keras, which would copy and track it

    def get_config(self) -> dict[str, Any]:
        config = {key: each.to_json() if isinstance(each, Features) else each for key, each in self.arguments.items()}
        return {"name": self.name, "trainable": self.trainable, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | ({"features": Features(**config["features"])} if "features" in config else {}))


class Pooled(Configured):
    """A layer that learns from sums over a minibatch's rows, and not from gradients.

    With several workers, the service adds up all their sums between `pool` and `fold`. So the result does not depend
    on how many there are, as that of batch normalisation does.
    """

    def pool(self, *sums: Tensor) -> None:
        """Takes this step's sums, which have fixed shapes."""
        if self.trainable:
            self.fold(*sums)

    def fold(self, *sums: Tensor) -> None:
        """Updates the layer's non-trainable weights."""
        raise NotImplementedError
