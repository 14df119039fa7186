"""Spares Spark's Python workers most of the full garbage collection that follows each of their tasks."""

import gc
from functools import cache


@cache
def freeze_imports(kind_of_task: str) -> None:
    """Call once that kind's modules are loaded. Walking Arrow's and pandas's takes longer than a small task.

    It acts once in a process, because a frozen object is never collected if it is part of a cycle.
    """
    from pyspark import TaskContext

    if TaskContext.get():
        gc.collect()
        gc.freeze()
