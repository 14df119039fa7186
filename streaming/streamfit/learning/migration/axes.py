"""Names for the places along a weight's axes, and the stored form of all of a model's."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamfit.store.deltas import ROWS

T = TypeVar("T", bound=Hashable)

KEY = "(axes)"
LABEL, UNTRACED, NOTHING = "(label)", "(untraced)", "(nothing)"
"""Sources that are no key of the layout. The last is the zeros that stand in where a model has no id or no number."""

Name = tuple[str, str]
"""The key of a layer or a column, and one of its values."""


class Axis(NamedTuple):
    """What the places along one axis stand for. With neither names nor a vocabulary, only their order is known."""

    names: list[list[Name]] | None = None
    """Each place has several where values are added up or multiplied, the most telling first."""
    vocabulary: str | None = None
    is_input: bool = False
    """Whether the weight multiplies what comes in at these places."""


@dataclass
class Axes:
    """All that a migration must know of the saved model, beyond its layout."""

    weights: dict[str, list[Axis]] = field(default_factory=dict)
    vocabularies: dict[str, dict[str, Any]] = field(default_factory=dict)
    fields: dict[str, list[str]] = field(default_factory=dict)
    """Those of each `Ids` layer."""
    outputs: list[list[str]] = field(default_factory=list)
    """For each output, its label and its own name."""
    only_input: str | None = None
    """The column of a model with one input, which its layout calls by a number."""

    def to_array(self) -> np.ndarray:
        return np.frombuffer(zlib.compress(json.dumps(vars(self), separators=(",", ":")).encode()), np.uint8)

    @classmethod
    def stored_in(cls, arrays: Mapping[str, np.ndarray]) -> Axes:
        record = json.loads(zlib.decompress(arrays[KEY].tobytes()))
        for axes in record["weights"].values():
            axes[:] = [Axis(names and [list(map(tuple, each)) for each in names], *rest) for names, *rest in axes]
        return cls(**record)


def as_delta(array: np.ndarray) -> dict[str, np.ndarray]:
    """Says that the stored form is as in the full checkpoint. A vocabulary can be far larger than a delta."""
    return {KEY: array[:0], KEY + ROWS: np.empty(0, np.int32)}


def numbered_repeats(values: Iterable[T]) -> list[tuple[T, int]]:
    """Each value, with how many times it has come before."""
    seen: Counter[T] = Counter()
    found = []
    for value in values:
        found.append((value, seen[value]))
        seen[value] += 1
    return found
