"""Spark's optimized plan of a DataFrame, as data."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Node = dict[str, Any]
"""A step of the plan or of an expression, as Spark writes it in JSON."""


class Plan(NamedTuple):
    """The steps by which Spark would compute a DataFrame, and the columns that come out."""

    nodes: list[Node]
    """Parents first."""
    results: list[tuple[str, int]]
    """The name and the id of each of the frame's columns."""


def plan_of(frame: DataFrame) -> Plan | None:
    """None if Spark cannot write it, or if it has subqueries, whose plans are apart."""
    from py4j.protocol import Py4JError

    try:
        plan: Any = frame._jdf.queryExecution().optimizedPlan()
        if plan.subqueriesAll().nonEmpty():
            return None
        nodes, results = json.loads(plan.toJSON()), plan.output()
        if kind(nodes[0]) == "Project":  # as is usual. It saves three calls to the JVM for each column.
            ids = [id_of(tree[0]) for tree in nodes[0]["projectList"]]
        else:
            ids = [results.apply(index).exprId().id() for index in range(results.size())]
    except (Py4JError, RecursionError):
        return None
    return Plan(nodes, list(zip(frame.columns, ids, strict=True)))


def kind(node: Node) -> str:
    return node["class"].rpartition(".")[2]


def id_of(attribute: Node) -> int:
    return attribute["exprId"]["id"]


def made_by(node: Node) -> list[Node]:
    """The attributes that a step makes from nothing that the plan shows, as a decoder does."""
    return [tree[0] for tree in expressions(node.get("output"))]


def expressions(value: Any) -> Iterator[list[Node]]:
    """The expression trees in a plan node's fields. Each is a list of its nodes, parents first."""
    if isinstance(value, list) and value and isinstance(value[0], dict) and "num-children" in value[0]:
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from expressions(each)


def references(tree: Sequence[Node]) -> Iterator[tuple[int, list[Node]]]:
    """The id of each attribute in a tree, with the nodes above it from the root down."""
    parents: list[Node] = []
    awaited: list[int] = []
    for node in tree:
        while awaited and not awaited[-1]:
            parents.pop()
            awaited.pop()
        if awaited:
            awaited[-1] -= 1
        if kind(node) == "AttributeReference":
            yield id_of(node), parents[:]
        parents.append(node)
        awaited.append(node["num-children"])
