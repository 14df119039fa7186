"""Notices a column that is always filled, as when its field was renamed. No record is rejected for that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import listing

ROWS = 1000


class FillWatch:
    """Counts the rows since each column with a fill last had a value. It starts afresh with each run."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()

    @property
    def always_filled(self) -> list[str]:
        return [name for name, rows in self._rows.items() if rows >= ROWS]

    def observe(self, columns: Sequence[Column], supplied: Collection[str], rows: int) -> str:
        """Takes a batch, and gives a warning for the columns that it takes past the limit."""
        before = self.always_filled
        # Parts are reported under their own names by some decoders, and under the column's by others.
        absent = (each for each in columns if each.fill is not None and {each.name, *each.parts}.isdisjoint(supplied))
        self._rows = Counter({each.name: self._rows[each.name] + rows for each in absent})
        if not (new := [name for name in self.always_filled if name not in before]):
            return ""
        return f"the last {ROWS:,} rows had no value for {listing(new)}, and got the `fill`. Was a field renamed?"
