"""The fast path for JSON: Arrow's reader, used only where it gives what Python's would."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ..arrays import bytes_of, is_list, is_numeric, nulls
from ..checks.batches import batch_leaves
from ..checks.scalars import EXACT_IN_FLOAT
from ..contract import Column
from ..names import Names, is_required, sources

_FEWEST = 24  # Below this, Python reads the records sooner than Arrow finds the bad one.
_PIECES = 8
_MOST_FIELDS = 5000
_KINDS = {bool: "bool", int: "number", float: "number", str: "string", list: "list", dict: "record"}


class ArrowReader:
    """Reads the records that have the fields and types of a sample."""

    def __init__(self, sample: Sequence[Mapping[str, Any]], columns: Sequence[Column]) -> None:
        self._wanted = [(name, column) for column in columns for name in sources(column)]
        tree = _describe(list(sample)) if sample else {}
        paths = list(_paths(tree))
        names = Names(".".join(path) for path in paths)
        self._usable = bool(sample) and len(paths) <= _MOST_FIELDS
        # A field that is skipped might be another spelling of a wanted one. That cannot matter if each
        # wanted field has its exact name, and records that lack it are left to Python.
        self._skips = all(is_required(column) and name in names.found for name, column in self._wanted)
        kept: dict[str, Any] = {} if self._skips else tree
        for name, column in self._wanted:
            matches = names.candidates(name)
            path = paths[matches[0]] if matches else tuple(name.split("."))
            self._usable &= len(matches) < 2 and _place(kept, path, _wanted_type(_at(tree, path), column))
        try:
            self._schema = pa.schema(_arrow_type(kept))
        except UnicodeError:
            self._usable = False

    def read(self, records: pa.Array) -> tuple[pa.RecordBatch | None, np.ndarray]:
        """Read records that are each `{...}` and a line end. Gives a batch, and the rows that it holds."""
        if not self._usable or not len(self._schema) or not len(records):
            return None, np.empty(0, int)
        pieces = self._read_pieces(records, 0, 3)
        if not pieces:
            return None, np.empty(0, int)
        rows = np.concatenate([np.arange(start, start + table.num_rows) for start, table in pieces])
        (batch,) = pa.concat_tables([table for _, table in pieces]).combine_chunks().to_batches()
        doubtful = self._doubtful(batch)
        return (batch.filter(~doubtful), rows[~doubtful]) if doubtful.any() else (batch, rows)

    def _read_pieces(self, records: pa.Array, start: int, tries: int) -> list[tuple[int, pa.Table]]:
        data = bytes_of(records)[0]
        parsing = pyarrow.json.ParseOptions(
            explicit_schema=self._schema, unexpected_field_behavior="ignore" if self._skips else "error"
        )
        try:
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(data)), reading, parsing)
            if table.num_rows == len(records):
                return [(start, table)]
        except (pa.ArrowException, UnicodeError):
            pass
        step = -(-len(records) // _PIECES)
        if step < _FEWEST or tries == 1:
            return []
        firsts = range(0, len(records), step)
        return [piece for at in firsts for piece in self._read_pieces(records.slice(at, step), start + at, tries - 1)]

    def _doubtful(self, batch: pa.RecordBatch) -> np.ndarray:
        """Rows in which a wanted field may have been missed, or a whole number rounded."""
        doubtful = np.zeros(batch.num_rows, bool)
        fields = batch_leaves(batch)
        names = Names(name for name, _ in fields)
        for name, column in self._wanted:
            index = names.index(name)
            if index is None:
                return ~np.zeros(batch.num_rows, bool)
            array = fields[index][1]
            if is_required(column) and array.null_count:
                doubtful |= nulls(array)
            if column.dtype in ("int64", "uint64") or column.form in ("id", "numeric id"):
                owners = np.arange(len(array))
                while is_list(array.type):
                    owners, array = owners[array.value_parent_indices().to_numpy()], array.flatten()
                if array.type == pa.float64():
                    doubtful[owners[np.abs(array.to_numpy(zero_copy_only=False)) >= EXACT_IN_FLOAT]] = True
        return doubtful


def _describe(values: list[Any]) -> Any:
    """The commonest form of some values: a dict of forms, a list of one form, a Python type or None."""
    kinds = Counter(map(type, values))
    votes: Counter[str] = Counter()
    for kind, count in kinds.items():
        if kind in _KINDS:
            votes[_KINDS[kind]] += count
    match votes.most_common(1)[0][0] if votes else None:
        case "record":
            fields: dict[str, list[Any]] = {}
            for record in values:
                for key, value in record.items() if type(record) is dict else ():
                    fields.setdefault(key, []).append(value)
            return {key: _describe(found) for key, found in fields.items()}
        case "list":
            return [_describe([item for value in values if type(value) is list for item in value])]
        case "number":
            return float if kinds[float] else int
        case other:
            return {"bool": bool, "string": str, None: None}[other]


def _wanted_type(form: Any, column: Column) -> Any:
    if isinstance(form, list):
        return [_wanted_type(form[0], Column(column.name, column.dtype, classes=column.classes, form=column.form))]
    if form is None:
        element = float if is_numeric(column) else str
        return [element] if column.size > 1 and not column.parts else element
    if form in (int, float) and not column.form:
        # Text must get a whole number's own digits, so there a fraction has to fail.
        return int if not is_numeric(column) else float if column.dtype.startswith("float") else form
    return form


def _paths(tree: dict[str, Any]) -> list[tuple[str, ...]]:
    return [(key, *rest) for key, form in tree.items() for rest in (_paths(form) if isinstance(form, dict) else [()])]


def _at(tree: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _place(tree: dict[str, Any], path: tuple[str, ...], form: Any) -> bool:
    for key in path[:-1]:
        if tree.get(key) is None:
            tree[key] = {}
        if not isinstance(tree := tree[key], dict):
            return False
    tree[path[-1]] = form
    return not isinstance(form, dict)


def _arrow_type(form: Any) -> pa.DataType:
    if isinstance(form, dict):
        return pa.struct([(key, _arrow_type(inner)) for key, inner in form.items()])
    if isinstance(form, list):
        return pa.list_(_arrow_type(form[0]))
    return {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}.get(form, pa.string())
