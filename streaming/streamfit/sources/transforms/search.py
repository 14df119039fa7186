"""Finds the records on which a transform raises. Spark tells only that a task failed, so they are bisected."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

from streamfit.config.quantities import spell_duration
from streamfit.ingest.decoding import Origin, raw_name
from streamfit.ingest.frames import quoted
from streamfit.ingest.kafka import MESSAGE_COLUMNS
from streamfit.protocol.errors import InputError
from streamfit.protocol.splits import ORIGIN
from streamfit.sources.transforms.failures import is_evaluation_error, one_line, unlogged_errors
from streamfit.sources.transforms.usage import usage_of
from streamfit_connectors.records.contract import Column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_SAMPLE = 20
"""If so many records, picked by hash, each raise alone, the transform is taken to raise on all."""
_FRUITLESS_LOOKS = 3


class RaisesOnAll(Exception):
    """The transform raised on each record of a sample."""

    def __init__(self, reasons: dict[Origin, str]) -> None:
        self.reasons = reasons


class Search:
    """One search through a cached frame of decoded `columns`. Each try is a Spark job."""

    def __init__(
        self, rows: DataFrame, columns: Sequence[Column], transformed: Callable[[DataFrame], DataFrame], timeout: float
    ) -> None:
        self._rows = rows
        self._columns = columns
        self._transformed = transformed
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._found: dict[Origin, str] = {}
        self._fruitless_looks = 0

    def failing_records(self) -> dict[Origin, str]:
        """Each with its error. Empty if the rows pass as a whole, and InputError if they fail only together."""
        from pyspark.sql import functions

        if (reason := _error(self._transformed(self._rows))) is None:
            return {}
        origins = self._rows.select(f"{ORIGIN}.*")
        sample: list[Any] = list(map(tuple, origins.orderBy(functions.hash("place", "position")).take(_SAMPLE)))
        errors = ((each, self._error_between(each, each) or "") for each in sample)
        if sample and len(failing := dict(itertools.takewhile(lambda pair: pair[1], errors))) == len(sample):
            raise RaisesOnAll(failing)
        bounds = functions.min("position"), functions.max("position")
        self._ranges = sorted(map(tuple, origins.groupBy("place").agg(*bounds).collect()))
        self._starts = list(itertools.accumulate((last - first + 1 for _, first, last in self._ranges), initial=0))
        self._bisect(0, self._starts[-1], known_to_fail=True)
        if not self._found:
            raise InputError(f"`transform` raises on the batch, but on none of its records alone: {reason}")
        return self._found

    def _bisect(self, start: int, end: int, known_to_fail: bool) -> bool:
        """Whether the records with these indexes fail. A single one must fail twice, in case it was by chance."""
        if start == end:
            return False
        first, last = self._origin(start), self._origin(end - 1)
        if not known_to_fail and not self._error_between(first, last):
            return False
        if first != last:
            middle = (start + end) // 2
            self._bisect(middle, end, known_to_fail=not self._bisect(start, middle, known_to_fail=False))
        elif reason := self._error_between(first, last):
            self._found |= dict.fromkeys([first, *self._take_alike(first)], reason)
        return True

    def _take_alike(self, origin: Origin) -> list[Origin]:
        """Takes out the records that give the failing expression the same values, as a placeholder like "N/A" does."""
        from pyspark.sql import functions

        if self._fruitless_looks == _FRUITLESS_LOOKS:
            return []
        record = self._between(origin, origin)
        result = self._transformed(record)
        names = [quoted(name) for name in result.columns if name != ORIGIN]
        while len(names) > 1:
            left, right = names[: len(names) // 2], names[len(names) // 2 :]
            names = left if _error(result.select(left)) else right
        of_message = [name for name in MESSAGE_COLUMNS if name in record.columns]
        usage = usage_of(result.select(names), self._columns, (), of_message)
        read = [
            raw_name(index) for index, each in enumerate(self._columns) if usage[each.name] and each.dtype != "null"
        ]
        read += [name for name in of_message if usage[name]]
        alike: list[Any] = []
        if read and _error(result.select(names)):
            (values,) = record.select(read).collect()
            types = dict(record.dtypes)
            same = reduce(
                and_, (functions.col(each).eqNullSafe(functions.lit(values[each]).cast(types[each])) for each in read)
            )
            if len(alike := list(map(tuple, self._rows.where(same).select(f"{ORIGIN}.*").collect()))) > 1:
                self._rows = self._rows.where(~same)
        self._fruitless_looks += len(alike) < 2
        return alike

    def _origin(self, index: int) -> Origin:
        number = bisect.bisect_right(self._starts, index) - 1
        place, first, _ = self._ranges[number]
        return place, first + index - self._starts[number]

    def _between(self, first: Origin, last: Origin) -> DataFrame:
        from pyspark.sql import functions

        kind = self._rows.schema[ORIGIN].dataType
        low, high = (functions.struct(*map(functions.lit, each)).cast(kind) for each in (first, last))
        # A condition that is not deterministic keeps Spark from evaluating any of the transform before it.
        chosen = functions.col(ORIGIN).between(low, high) & (functions.monotonically_increasing_id() >= 0)
        return self._rows.where(chosen).coalesce(1)

    def _error_between(self, first: Origin, last: Origin) -> str | None:
        if time.monotonic() > self._deadline:
            example = "".join(f", as with: {reason}" for reason in itertools.islice(self._found.values(), 1))
            raise InputError(
                f"`transform` raises on so many records that finding them takes over {spell_duration(self._timeout)} "
                f"(`stall_timeout`). So far {len(self._found):,} have failed{example}. Let it give null for those, as "
                "try_cast and try_to_timestamp do."
            )
        return _error(self._transformed(self._between(first, last)))


def _error(result: DataFrame) -> str | None:
    """Computes a frame, and gives the error that an expression raised."""
    try:
        with unlogged_errors():
            result.write.format("noop").mode("append").save()
    except Exception as error:
        if not is_evaluation_error(error):
            raise
        if (reason := one_line(error)).startswith(("ImportError", "ModuleNotFoundError")):
            raise InputError(f"`transform` cannot run on an executor: {reason}") from None
        return reason
    return None
