"""Sends the result of a transform that works row by row. The columns that it only passes on stay out of the JVM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from streamfit.ingest.bypass import PROPERTY, Bypass
from streamfit.ingest.decoding import is_raw_name
from streamfit.ingest.frames import Cut, send_in_order
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.splits import ORIGIN
from streamfit.sources.frames import arrow_ready, for_each_partition
from streamfit.sources.transforms.plans import Node, expressions, id_of, kind, made_by, plan_of, references

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_BY_ROW = {"Project", "Filter", "Generate", "ArrowEvalPython", "BatchEvalPython"}
"""The steps that leave each row in its task and in its place."""


def find_bypass(result: DataFrame) -> Bypass | None:
    """None unless all that lies between the decoder and `result` works row by row, and keeps the origin.

    It is asked of each batch's own plan, as the function may make another for each.
    """
    if not (plan := plan_of(result)):
        return None
    count = next(index for index, node in enumerate(plan.nodes) if kind(node) not in _BY_ROW)
    decoder = plan.nodes[count]
    names = {id_of(each): each["name"] for each in made_by(decoder)}
    decoded = set(filter(is_raw_name, names.values()))
    if not (decoded and kind(decoder).endswith("MapInArrow")):
        return None
    read = _follow(plan.nodes[:count], names)
    results = [(name, names.get(attribute)) for name, attribute in plan.results]
    if (ORIGIN, ORIGIN) not in results or len(dict(results)) < len(results):
        return None
    passed = {name: source for name, source in results if source and source in decoded - read}
    return Bypass(sorted(decoded - read), passed, [name for name, _ in results])


def _follow(steps: Sequence[Node], names: dict[int, str]) -> set[str | None]:
    """Adds to `names` the attributes that only rename one of them. Returns the names that an expression reads."""
    read: set[str | None] = set()
    for step in reversed(steps):
        for tree in expressions(list(step.values())):
            if kind(step) != "Project" or [*map(kind, tree)] not in (
                ["AttributeReference"],
                ["Alias", "AttributeReference"],
            ):
                read.update(names.get(attribute) for attribute, _ in references(tree))
            elif name := names.get(id_of(tree[-1])):
                names[id_of(tree[0])] = name
    return read


def send_by_row(result: DataFrame, bypass: Bypass, routing: BatchRouting, cut: Cut) -> None:
    """The decoders are told only for this job, so any that the function runs itself sees all columns."""
    context = result.sparkSession.sparkContext
    computed = arrow_ready(result.drop(*bypass.passed))
    context.setLocalProperty(PROPERTY, bypass.as_text())
    try:
        for_each_partition(computed, partial(send_in_order, routing, bypass, cut))
    finally:
        context.setLocalProperty(PROPERTY, None)  # type: ignore[arg-type]
