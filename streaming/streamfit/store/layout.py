"""A model's layout: the tree of its layers and tensors, which format 3 stores to say what each tensor belongs to."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_serializer

OPTIMIZER = "(optimizer)"
"""The key of the optimizer itself. Its slots are keyed under their weights."""
Role = Literal["layer", "output", "weight", "optimizer", "seed", "vocabulary"]


class Entry(BaseModel):
    """A layer, an output of a functional model, a variable or a vocabulary."""

    model_config = ConfigDict(frozen=True)

    key: str
    """Its parent's key, a slash and a step of its own. A variable's tensor is stored under it."""
    role: Role
    holds: str = ""
    """A layer's class, a variable's type and shape, or a vocabulary's hash."""
    name: str = ""
    """The name that it was given, if any."""
    automatic_name: str = ""
    """The name that Keras chose otherwise. It depends on creation order, so only messages go by it."""
    attribute: str = ""
    """Where a parent that is not a graph keeps it, without the indexes of any lists."""
    index: int = 0
    """Its order among those in the same attribute."""
    feeds: tuple[tuple[str, ...], ...] = ()
    """In a graph, the nearest layers with weights or a vocabulary, and the inputs, whose values reach it.

    Each inner tuple is a place, as in a concatenation. Those that share one were added, multiplied or the like.
    An unnamed layer in a list has one place, with the columns that reach it.
    """
    config: str = ""
    """A hash of a layer's settings and of the operations around it. It only breaks ties, so it may change."""

    @property
    def parent(self) -> str:
        return self.key.rpartition("/")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a variable."""
        return tuple(json.loads(self.holds[self.holds.index("[") :]))

    @property
    def is_state(self) -> bool:
        return self.role not in ("layer", "output")

    @model_serializer
    def _without_empty_fields(self) -> dict[str, Any]:
        return {field: value for field, value in self if value}


def escaped(name: str) -> str:
    """A name as part of a key. The characters that keys reserve are percent-encoded."""
    return "".join(f"%{ord(each):02X}" if each in "%/@#()<>" else each for each in name)


def input_key(label: str) -> str:
    """How `feeds` refers to an input: by its column if the whole model has several, or else by its number."""
    return f"<{escaped(label)}>"
