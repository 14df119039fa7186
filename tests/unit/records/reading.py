"""Runs a decoder as its callers do, and checks what the contract promises of every result."""

import io
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamfit_connectors.records.arrays import arrow_type
from streamfit_connectors.records.formats import FormatOptions, make_format


@dataclass
class Result:
    rows: list = field(default_factory=list)
    positions: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    reject_positions: list = field(default_factory=list)
    consumed: int = 0

    @property
    def causes(self):
        counts = Counter()
        for reject in self.rejects:
            counts[reject.cause.value] += reject.count
        return dict(counts)

    @property
    def reason(self):
        (reject,) = self.rejects
        return reject.reason

    def column(self, name):
        return [row[name] for row in self.rows]

    def add(self, run, columns, base=0):
        check_run(run, columns)
        self.rows += run.rows.to_pylist()
        self.positions += (run.positions + base).tolist()
        self.rejects += run.rejects
        self.reject_positions += [None if r.position is None else r.position + base for r in run.rejects]
        self.consumed += run.consumed
        return self


def check_run(run, columns):
    run.rows.validate(full=True)
    assert run.rows.schema.names == [column.name for column in columns]
    assert len(run.positions) == run.rows.num_rows
    assert (np.diff(run.positions) > 0).all()
    for reject in run.rejects:
        assert reject.count > 0
        assert reject.reason.encode()
        assert len(reject.record.encode()) < 2000
    for column, array in zip(columns, run.rows.columns, strict=True):
        if column.loose:
            assert array.type == arrow_type(column)
            continue
        assert array.null_count == 0
        if column.shape:
            assert column.ragged or array.type.list_size == column.size
            array = array.flatten()
        if column.dtype != "string":
            numbers = array.to_numpy(zero_copy_only=False)
            assert np.can_cast(numbers.dtype, column.dtype)
            assert np.isfinite(numbers).all()


def decoder(**options):
    return make_format(FormatOptions(**options))


def read(data, columns, /, cuts=(), name="/drops/a", **options):
    """A whole file, in spans that meet at `cuts`."""
    data = data.encode() if isinstance(data, str) else data
    result, reader = Result(), decoder(**options)
    for span in pairwise([0, *cuts, max(len(data), 1)]):
        base = result.consumed
        for run in reader.read_file(io.BytesIO(data), name, columns, span):
            result.add(run, columns, base)
    return result


def receive(messages, columns, /, **options):
    run = decoder(**options).read_values(pa.array(messages, pa.binary()), columns)
    result = Result().add(run, columns)
    assert len(result.rows) + sum(result.causes.values()) == result.consumed == len(messages)
    return result


def infer(data, **options):
    columns = decoder(**options).infer_file(io.BytesIO(data), "/drops/a")
    assert all(column.loose for column in columns)
    return {column.name: (column.dtype, *column.shape) for column in columns}
