"""Notices batches that each hold one class, from which a model learns only which came last."""

from __future__ import annotations

import math
from collections.abc import Mapping

from streamfit.protocol.training import LabelCount

_FEWEST_ROWS = 100
_SURPRISE = 50
"""Minus the log of such a batch's chance, were its rows drawn from all so far. It is high, as labels come in runs."""
_OF_A_STREAM = (
    "If a stream join makes the labels, it gives the matches first: use [labels] instead. If the input is sorted by "
    "its label, shuffle it."
)
_OF_A_JOIN = "If all are no, labels may have been lost. If all are yes, check `key` and `column` under [labels]."


def observe(before: int, counts: Mapping[str, LabelCount], is_joined: bool = False) -> tuple[int, str]:
    """Returns the count of such batches, and a warning each time that it has doubled."""
    for output, (positives, rows, share) in counts.items():
        chance = share if positives else 1 - share
        if (
            rows < _FEWEST_ROWS
            or 0 < positives < rows
            or (share < 1 and rows * math.log(chance or 1e-300) > -_SURPRISE)
        ):
            continue
        if (before + 1).bit_count() > 1:
            return before + 1, ""
        return before + 1, (
            f"all {rows:,} labels of {output} are {'yes' if positives else 'no'}, and {share:.0%} of all so far "
            "are yes. "
            "A model that learns one class at a time predicts whichever came last. "
            + (_OF_A_JOIN if is_joined else _OF_A_STREAM)
        )
    return before, ""
