"""Tells the errors that a transform raises on data from the cluster's, and puts them briefly."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamfit.cluster.jobs import spark_message

_MOST_CAUSES = 20
_DATA_EXCEPTION, _UDF_EXCEPTION = "22", "39"
"""Classes of SQLSTATE."""
_PYTHON_OUTAGE = re.compile(r"[\w.]*(Connection\w*Error|BrokenPipeError|Timeout(Error)?|MemoryError|gaierror)(:|$)")
"""A Python UDF's error that says nothing about its record. Spark passes on only the text."""
_PY4J_PREAMBLE = re.compile(r"^An error occurred while calling \S+\s+: ([\w.$]+: )?")
_CONTEXT_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


def is_evaluation_error(error: BaseException) -> bool:
    """Whether an expression or a UDF raised, rather than an executor or a disk failing, or the job being cancelled."""
    from py4j.java_gateway import is_instance_of
    from pyspark import SparkContext

    cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    causes: list[object] = []
    while cause is not None and len(causes) < _MOST_CAUSES:
        causes.append(cause)
        cause = cause.getCause()

    def of_class(*classes: str) -> list[Any]:
        return [each for each in causes for name in classes if is_instance_of(SparkContext._gateway, each, name)]

    states = {str(each.getSqlState())[:2] for each in of_class("org.apache.spark.SparkThrowable")}
    if _DATA_EXCEPTION in states:  # a JSON parser's complaint is an IOException
        return True
    if of_class("java.io.IOException", "java.lang.Error") or _PYTHON_OUTAGE.match(one_line(error)):
        return False
    return _UDF_EXCEPTION in states or bool(of_class("java.lang.RuntimeException"))


def one_line(error: BaseException) -> str:
    """The first line of a Spark error, or the last of a Python traceback."""
    text = _PY4J_PREAMBLE.sub("", spark_message(error)).partition("JVM stacktrace:")[0]
    _, is_python, traceback = text.rpartition("Traceback (most recent call last):")
    lines = [line for line in traceback.splitlines() if line.strip() and not (is_python and line[0].isspace())]
    return next(iter(lines), type(error).__name__).strip()[:500]


@contextmanager
def unlogged_errors() -> Iterator[None]:
    """PySpark 4 logs a query's error as JSON even if it is caught. This stops that for the calling thread."""
    try:
        from pyspark.logger import PySparkLogger
    except ImportError:  # Spark 3.5 logs nothing
        loggers = []
    else:
        loggers = list(map(PySparkLogger.getLogger, _CONTEXT_LOGGERS))
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for logger in loggers:
        logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_from_elsewhere)
