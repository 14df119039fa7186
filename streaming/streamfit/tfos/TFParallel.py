"""Runs independent copies of a function, which form no TensorFlow cluster."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from streamfit.driver.halt import Halt
from streamfit.driver.slots import await_slots, count_slots
from streamfit.errors import ConfigError
from streamfit.tfos.driver.nodes import Nodes
from streamfit.tfos.node.program import Role

if TYPE_CHECKING:
    from pyspark import SparkContext

_START_SECONDS = 600


def run(
    sc: SparkContext, map_fn: Callable[[Any, Any], Any], tf_args: Any, num_executors: int, use_barrier: bool = True
) -> list[Any]:
    """Returns what each copy returned. Without `use_barrier`, those that find no slot wait for a later turn."""
    if num_executors < 1:
        raise ConfigError("`num_executors` must be at least 1.")
    results: list[Any] = []
    while waiting := range(len(results), num_executors):
        if not use_barrier:
            await_slots(sc, 1, _START_SECONDS, Halt())
            waiting = waiting[: max(count_slots(sc), 1)]
        with closing(Nodes(sc, [Role(number, "worker", number) for number in waiting], _START_SECONDS)) as nodes:
            nodes.run(map_fn, tf_args, among=num_executors)
            nodes.await_return(nodes.members, None, "timeout")
            results += map(nodes.result_of, nodes.members)
    return results
