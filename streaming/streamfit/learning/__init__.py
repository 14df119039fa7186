"""The Keras side, which runs on the nodes. Only `signature` and `schedule` load no TensorFlow."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A TensorFlow or Keras tensor. Neither library has types that mypy can follow."""
