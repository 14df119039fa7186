"""Rebases the dates of Parquet files that Spark wrote in the Julian calendar, which it used before 1582-10-15."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .arrays import nulls

_FIRST_GREGORIAN_DAY = -141_427
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_TICKS_A_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


class Rebaser:
    """Converts one file's Julian dates, if its footer shows a `LEGACY` rebase mode or an old Spark version."""

    def __init__(self, parquet: pq.ParquetFile) -> None:
        footer = parquet.metadata.metadata or {}
        version = footer.get(b"org.apache.spark.version", b"")
        self._dates = version.startswith(b"2.") or b"org.apache.spark.legacyDateTime" in footer
        has_julian_int96 = version.startswith((b"2.", b"3.0.")) or b"org.apache.spark.legacyINT96" in footer
        leaves = parquet.schema if has_julian_int96 else ()
        self._int96 = [f"{leaf.path}." for leaf in leaves if leaf.physical_type == "INT96"]

    def rebase(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch with every date on the same day of the month in the Gregorian calendar."""
        if not (self._dates or self._int96):
            return batch
        arrays = [
            self._rebase(array, any(path.startswith(f"{name}.") for path in self._int96))
            for array, name in zip(batch.columns, batch.schema.names, strict=True)
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)

    def _rebase(self, array: pa.Array, is_int96: bool) -> pa.Array:
        kind = array.type
        if pa.types.is_struct(kind) and kind.num_fields:
            children = [self._rebase(array.field(at), is_int96) for at in range(kind.num_fields)]
            return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
        if pa.types.is_list(kind) or pa.types.is_map(kind):
            if pa.types.is_map(kind):
                values = pa.StructArray.from_arrays(
                    [array.keys, self._rebase(array.items, is_int96)], fields=[kind.key_field, kind.item_field]
                )
            else:
                values = self._rebase(array.values, is_int96)
            return pa.Array.from_buffers(kind, len(array), array.buffers()[:2], offset=array.offset, children=[values])
        if pa.types.is_date32(kind) and self._dates:
            return _to_gregorian(array, pa.int32(), 1)
        # Arrow gives INT96 no zone. Spark's other times without one were never Julian.
        if pa.types.is_timestamp(kind) and (self._dates if kind.tz else is_int96):
            return _to_gregorian(array, pa.int64(), _TICKS_A_DAY[kind.unit])
        return array


def _to_gregorian(array: pa.Array, storage: pa.DataType, ticks_a_day: int) -> pa.Array:
    ticks = array.view(storage).fill_null(0).to_numpy().astype(np.int64)
    days = ticks // ticks_a_day
    years = (4 * (days - _JULIAN_MARCH_OF_YEAR_0) + 3) // 1461  # from March, so that a leap day comes last
    shifts = np.where(days < _FIRST_GREGORIAN_DAY, 2 - years // 100 + years // 400, 0)
    return pa.array(ticks + shifts * ticks_a_day, storage, mask=nulls(array)).view(array.type)
