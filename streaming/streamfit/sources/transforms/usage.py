"""Reads from Spark's optimized plan what a transform and the model do with each decoded column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from streamfit.ingest.decoding import raw_name
from streamfit.sources.transforms.plans import Node, expressions, id_of, kind, made_by, plan_of, references
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import fold, sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Use(Enum):
    """What becomes of a value. It tells whether the same value in a wider type would give the same result."""

    FLOAT = auto()
    INTEGER = auto()
    TEXT = auto()
    COMPARISON = auto()
    """As a number, with other numbers."""
    NEUTRAL = auto()
    """Copied to the result, or tested for null."""
    DROPNA = auto()
    """Its row is dropped if it is null."""
    OTHER = auto()
    """Hashed, given to a UDF, or anything else whose result may depend on the type."""


Usage = Mapping[str, frozenset[Use]]
"""By column. One that nothing reads has no use."""

_CASTS = {"double": Use.FLOAT, "float": Use.FLOAT, "string": Use.TEXT}
_CASTS |= dict.fromkeys(("long", "integer", "short", "byte", "decimal", "boolean"), Use.INTEGER)
_TESTS = {"IsNull": Use.NEUTRAL, "IsNotNull": Use.NEUTRAL, "AtLeastNNonNulls": Use.DROPNA}
_TESTS |= dict.fromkeys(("EqualTo", "EqualNullSafe", "In", "InSet"), Use.COMPARISON)
_TESTS |= dict.fromkeys(("LessThan", "LessThanOrEqual", "GreaterThan", "GreaterThanOrEqual"), Use.COMPARISON)
_KEEP_THE_VALUE = {
    "Add",
    "Subtract",
    "Multiply",
    "UnaryMinus",
    "Abs",
    "Least",
    "Greatest",
    "Coalesce",
    "CaseWhen",
    "If",
}
"""Expressions that give the same number whether they are worked out in whole numbers or in floats."""


def usage_of(
    output: DataFrame, columns: Sequence[Column], wanted: Sequence[Column], further: Sequence[str] = ()
) -> Usage:
    """`output` stems from a decoded frame of `columns` and `further` ones, and goes to a model that reads `wanted`."""
    decoded = {raw_name(index): column.name for index, column in enumerate(columns)}
    names = decoded | {name: name for name in further}
    unknown = {name: frozenset({Use.OTHER}) for name in names.values()}
    if not (plan := plan_of(output)):
        return unknown
    flow, decoders = _Flow(), []
    for node in plan.nodes:
        made = made_by(node)
        if any(each.get("name") in decoded for each in made):
            decoders += made
        else:
            flow.add(node)
    if not decoders:  # the transform has cached its input, or has gone through an RDD
        return unknown
    by_model = {fold(name): _use_by_model(column) for column in wanted for name in sources(column)}
    for name, result_id in plan.results:
        flow.uses[result_id].add(by_model.get(fold(name), Use.NEUTRAL))
    usage = {name: frozenset[Use]() for name in names.values()}
    for attribute in (each for each in decoders if each["name"] in names):
        usage[names[attribute["name"]]] |= flow.all_uses(id_of(attribute))
    return usage


class _Flow:
    """Each attribute's own uses, and the aliases that carry its value on."""

    def __init__(self) -> None:
        self.uses: dict[int, set[Use]] = defaultdict(set)
        self._aliases: dict[int, set[int]] = defaultdict(set)

    def add(self, node: Node) -> None:
        for tree in expressions(list(node.values())):
            if len(tree) > 1 or kind(node) != "Project":  # a projection's bare column is only passed on
                for attribute, parents in references(tree):
                    self._follow(attribute, parents)

    def all_uses(self, attribute: int) -> set[Use]:
        """An alias that is never mentioned again flows on unseen, as into a union."""
        onward = (self.all_uses(alias) or {Use.OTHER} for alias in self._aliases[attribute] - {attribute})
        return self.uses[attribute].union(*onward)

    def _follow(self, attribute: int, parents: Sequence[Node]) -> None:
        parent = next((each for each in reversed(parents) if kind(each) not in _KEEP_THE_VALUE), None)
        step = kind(parent) if parent else None
        if parent and step == "Alias":
            self._aliases[attribute].add(id_of(parent))
        elif parent and step == "Cast":
            self.uses[attribute].add(_CASTS.get(str(parent["dataType"]).partition("(")[0], Use.OTHER))
        else:
            self.uses[attribute].add(_TESTS.get(str(step), Use.OTHER))


def _use_by_model(column: Column) -> Use:
    if column.dtype == "string" or column.classes:
        return Use.TEXT
    return Use.FLOAT if "float" in column.dtype else Use.INTEGER
