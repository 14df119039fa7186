"""A commit's tensors as a full checkpoint and the deltas since.

Delta n is the parts "model-n" and "training-n". It has every small tensor whole. Of a table it has some rows, whose
numbers are in the tensor of the same name with "@rows" after it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamfit.store.manifest import Part

KINDS = ("model", "training")
ROWS = "@rows"
MOST_DELTAS = 256
MOST_BYTES_PER_FULL = 2
"""Both bound the time to restore."""
MOST_SHARE = 0.75
"""Of the tables' size, which a delta's rows and their numbers must stay under. Gathering them has a cost too."""


def next_delta(parts: Mapping[str, Part]) -> int | None:
    """Returns the number of the delta that may follow these parts, or None if a full checkpoint is due."""
    full = sum(part.size for name, part in parts.items() if name in KINDS)
    count = len(parts) // len(KINDS) - 1
    is_short = sum(part.size for part in parts.values()) - full < MOST_BYTES_PER_FULL * full
    return count + 1 if is_short and count < MOST_DELTAS else None


def delta_name(kind: str, number: int) -> str:
    return f"{kind}-{number:04}"


def chain(parts: Mapping[str, object], kind: str) -> list[str]:
    """Returns the full part's name, and then its deltas' in their order."""
    return sorted(name for name in parts if name.partition("-")[0] == kind)
