"""Routes a DStream's RDDs to whatever is attached to it.

Spark checkpoints the function that a DStream calls, so that function holds only a name. Those checkpoints also name
this module, `receivers` and `on_rdd`, which must therefore stay.
"""

from __future__ import annotations

import sys
from datetime import datetime
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pyspark import RDD


class Receiver(Protocol):
    """Takes a DStream's batches."""

    def on_rdd(self, time_ms: int, rdd: RDD[Any]) -> None: ...


receivers: dict[str, Receiver] = {}


def forward(stream: Any, name: str) -> None:
    """Sends each of the stream's RDDs to the receiver that has this name at the time."""

    def on_rdd(when: datetime, rdd: RDD[Any]) -> None:
        from streamfit.sources.rdds import receivers

        if name not in receivers:
            raise RuntimeError(f"Nothing with the name {name} is attached to this DStream.")
        receivers[name].on_rdd(round(when.timestamp() * 1000), rdd)

    stream.foreachRDD(on_rdd)


def accept_earlier_checkpoints() -> None:
    """Provides the receivers under the name that the functions in earlier releases' checkpoints import."""
    module = sys.modules["streamfit.driver.feeds"] = ModuleType("streamfit.driver.feeds")
    vars(module)["dstreams"] = SimpleNamespace(_live=receivers)
