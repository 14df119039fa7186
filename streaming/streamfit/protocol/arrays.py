"""The form in which a node hands rows to its learner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True)
class Texts:
    """An array of strings, as places in one buffer. A Python object for each would cost more than learning from it."""

    data: memoryview
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> Texts:
        return Texts(self.data, self.starts[rows], self.lengths[rows])

    def trimmed(self) -> Texts:
        """Without the bytes before its first string and after its last."""
        first, past = self.starts.min(initial=len(self.data)), (self.starts + self.lengths).max(initial=0)
        return Texts(self.data[first:past], self.starts - first, self.lengths)


Rows: TypeAlias = Sequence[np.ndarray | Texts]
"""An array for each of a signature's columns, and then the rows' lengths in each ragged one."""
