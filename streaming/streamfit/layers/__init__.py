"""Keras layers that learn from raw columns. The names in `__all__` are public, and docs/features.md describes them."""

from streamfit.layers.effects import Effects
from streamfit.layers.embedding import IdEmbedding
from streamfit.layers.ids import Ids
from streamfit.layers.model import compiled, inputs
from streamfit.layers.numbers import Numbers
from streamfit.layers.optimizer import OnlineAdagrad
from streamfit.layers.output import Output
from streamfit.layers.stack import Stack
from streamfit.protocol.features import Features

__all__ = [
    "Effects",
    "Features",
    "IdEmbedding",
    "Ids",
    "Numbers",
    "OnlineAdagrad",
    "Output",
    "Stack",
    "compiled",
    "inputs",
]
