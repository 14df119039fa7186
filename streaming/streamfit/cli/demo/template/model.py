"""Makes the demo's label. The model is a ready-made one, and learns from each flight's schedule alone."""

from typing import Any


def prepare(flights: Any) -> Any:
    """Runs in Spark, on each micro-batch. A cancelled flight gets no label, so it is rejected."""
    return flights.withColumn("late", flights.arr_delay >= 15)
