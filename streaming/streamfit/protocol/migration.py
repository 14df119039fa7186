"""What a migration does to each tensor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Fate = Literal["kept", "grown", "changed", "new", "dropped"]


@dataclass(frozen=True)
class TensorPlan:
    """One tensor, by the path of the names in the user's code."""

    name: str
    fate: Fate
    detail: str = ""


@dataclass(frozen=True)
class MigrationPlan:
    """How one model's state is carried into its edited builder."""

    tensors: list[TensorPlan] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    """Each reason for which predictions may change."""
    is_needed: bool = True
    """False if the service would load the state as it is."""

    @property
    def summary(self) -> str:
        counts = Counter(each.fate for each in self.tensors)
        return ", ".join(f"{count} {fate}" for fate, count in counts.items())

    def lines(self) -> list[str]:
        width = max((len(each.name) for each in self.tensors), default=0)
        table = [f"  {each.fate:<8} {each.name:<{width}}  {each.detail}".rstrip() for each in self.tensors]
        if not self.cautions:
            return [*table, "Nothing that was learned is lost, and the new parts add nothing to a prediction at first."]
        return [*table, "Predictions will change:", *(f"  {each}" for each in self.cautions)]
