"""Keeps Spark's own logging from burying a command's messages."""

from __future__ import annotations

import logging
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import SparkContext

log = logging.getLogger("streamfit")
LEVEL_KEY = "spark.log.level"
_DEFAULT_PROFILE = "org/apache/spark/log4j2-defaults.properties"
_ERROR_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


def has_own_logging(jvm: Any) -> bool:
    """Whether log4j was given a configuration other than the one in Spark's jar, by whichever means."""
    try:
        source = jvm.org.apache.logging.log4j.LogManager.getContext(False).getConfiguration().getConfigurationSource()
        location = source.getLocation()
    except Exception:  # this Spark logs through something else
        return True
    return location is not None and not location.endswith(_DEFAULT_PROFILE)


def silence_pyspark(context: SparkContext) -> None:
    """Stops what PySpark prints by itself about failures that also reach us as exceptions."""
    with suppress(ImportError):  # Spark 3.5 has no such loggers
        from pyspark.logger import PySparkLogger

        for name in _ERROR_LOGGERS:
            PySparkLogger.getLogger(name).disabled = True
    warnings.filterwarnings("ignore", "Unable to cleanly shutdown Spark JVM", RuntimeWarning)
    # Py4J reports a broken call to the root logger. Its finalizer thread may be in one whenever the JVM exits.
    logging.getLogger().addFilter(_is_not_from_py4j)
    # When the JVM dies, this server's thread would print a traceback. PySpark has no setting for it.
    if server := getattr(context, "_accumulatorServer", None):
        server.handle_error = lambda *_: log.debug("Spark's accumulator connection ended.", exc_info=True)


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    return Path(record.pathname).parent.name != "py4j"
