"""Makes the demo's label. The model is a ready-made one, and learns from each flight's schedule alone."""

from typing import Any


def prepare(arrivals: Any) -> Any:
    """Runs in Spark, on each micro-batch of labels."""
    return arrivals.withColumn("late", arrivals.arr_delay >= 15)
