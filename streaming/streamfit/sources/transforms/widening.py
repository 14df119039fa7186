"""Decides how a transform's column types follow the data. The same value must keep giving the model the same input."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from streamfit.sources.transforms.usage import Usage, Use
from streamfit_connectors.records.checks.kinds import CODE
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import fold, parents_of

MOST_COLUMNS = 2000
"""No field is added beyond this, or records that use their data as keys would add columns for ever."""
Columns = tuple[Column, ...]
_NARROWEST_FIRST = ("bool", "int64", "float32", "float64", "date", "timestamp", "string", "binary")
_WIDER = {
    "bool": ("int64", "float64", "string"),
    "int64": ("float64", "string"),
    "date": ("timestamp", "string"),
    "timestamp": ("string",),
    "string": (),
    "binary": (),
    "float64": ("string",),
}
_MOST_TRIED_APART = 20
_AS_ANYTHING = {Use.NEUTRAL, Use.DROPNA}
_AS_NUMBER = {Use.FLOAT, Use.COMPARISON, *_AS_ANYTHING}
_AS_TEXT = {Use.TEXT, *_AS_ANYTHING}


@dataclass(frozen=True)
class Widening:
    """The wider types that a batch needs."""

    lasting: Columns = ()
    """Columns for which the wider type changes no result, so that all rows have it from now on."""
    for_misfits: Columns = ()
    """Columns for which it might, as under a hash. Only the records that need the wider type are given it."""


def untyped(column: Column) -> Column:
    """A column that has had no value gets the type "null", and is not decoded until it has one."""
    return replace(column, dtype="null", guessed=False) if column.guessed else column


def replaced(columns: Columns, others: Iterable[Column]) -> Columns:
    """`columns`, with those of `others` in place of their namesakes or else at the end."""
    return tuple(({each.name: each for each in columns} | {each.name: each for each in others}).values())


def with_new_fields(columns: Columns, found: Collection[Column]) -> Columns:
    """Adds the fields that first appear, and types the columns that have their first value."""
    known = {fold(each.name): each for each in columns}
    added: dict[str, Column] = {}
    for column in sorted(map(untyped, found), key=_narrowest_first):
        key = fold(column.name)
        if key in known and known[key].dtype == "null" != column.dtype:
            added.setdefault(key, replace(column, name=known[key].name))
        elif key not in known and len(known) + len(added) < MOST_COLUMNS:
            added.setdefault(key, column)
    columns = replaced(columns, added.values())
    records = parents_of(each.name for each in columns)
    return tuple(each for each in columns if each.dtype != "null" or each.name not in records)


def widen(
    columns: Columns, found: Collection[Column], usage: Usage, usage_with: Callable[[Columns], Usage | None]
) -> Widening:
    """`usage_with` analyses the transform with some columns replaced, and gives None if it cannot take them."""
    choices = {column.name: options for column in columns if (options := _wider_types(column, found))}
    as_text = tuple(options[-1] for options in choices.values() if options[-1].dtype == "string")
    groups = [(each,) for each in as_text] if len(as_text) <= _MOST_TRIED_APART else [as_text]
    # Text in a column that is then read as a number is a bad value, not a new type.
    takes_text = {
        column.name
        for group in groups
        if (wider := usage_with(group))
        for column in group
        if not wider[column.name] & {Use.FLOAT, Use.INTEGER}
    }
    lasting, for_misfits = [], []
    for column in (each for each in columns if each.name in choices):
        options = [each for each in choices[column.name] if each.dtype != "string" or each.name in takes_text]
        if harmless := [each for each in options if _changes_nothing(column, each, usage[column.name])]:
            lasting.append(harmless[0])
        elif options and _kinds(column, found) - {CODE}:
            for_misfits.append(options[-1] if "string" in _kinds(column, found) else options[0])
    return Widening(*(tuple(each) if each and usage_with(tuple(each)) else () for each in (lasting, for_misfits)))


def _kinds(column: Column, found: Collection[Column]) -> set[str]:
    """The types that the column's misfit values would need. Its own stands for a list in place of one value."""
    held = {"null"} | {kind for kind, wider in _WIDER.items() if column.dtype in wider}
    return {each.dtype for each in found if each.name == column.name} - held


def _wider_types(column: Column, found: Collection[Column]) -> list[Column]:
    """The types to consider, narrowest first."""
    if column.dtype == "null" or not (kinds := _kinds(column, found)):
        return []
    if not column.shape and any(each.shape for each in found if each.name == column.name):
        return [replace(column, shape=(1,))]
    ladder = _WIDER.get(column.dtype, ("float64", "string"))
    wider = [kind for kind in ladder if kind in kinds and kind != "string"][-1:]
    if "string" in ladder and kinds != {column.dtype}:
        wider.append("string")
    return [replace(column, dtype=kind) for kind in wider]


def _changes_nothing(column: Column, wider: Column, uses: frozenset[Use]) -> bool:
    if wider.shape != column.shape:
        return uses <= _AS_ANYTHING
    if wider.dtype == "string":
        return uses <= _AS_TEXT
    return uses <= (_AS_NUMBER if wider.dtype != "timestamp" else _AS_ANYTHING)


def _narrowest_first(column: Column) -> tuple[bool, str, int, Sequence[int]]:
    """Tasks report in any order, and the result must not depend on it."""
    rank = _NARROWEST_FIRST.index(column.dtype) if column.dtype in _NARROWEST_FIRST else 0
    return column.dtype == "null", column.name, rank, column.shape
