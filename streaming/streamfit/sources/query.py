"""Runs a Structured Streaming query whose batches go to a callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamfit.cluster.halt import Halted, hide_from_py4j
from streamfit.cluster.jobs import spark_message
from streamfit.sources.query_errors import classify, start_failure
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.spark.logs import QueryLog
from streamfit_connectors.spark.sessions import callback_connection

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def query_log(root: Folder, generation: int) -> QueryLog:
    """Returns the checkpoint of a query that goes on from one run to the next."""
    return QueryLog(root, f"spark/{generation}")


@dataclass
class _Callback:
    """A function that can be taken back from the JVM. Neither side can collect a cycle that runs through both."""

    function: Callable[[DataFrame, int], None] | None
    _raised: Halted | None = None

    def __call__(self, frame: DataFrame, number: int) -> None:
        if not (function := self.function):
            raise Halted
        try:
            function(frame, number)
        except Halted as error:
            self._raised = error
            raise

    def take_back(self) -> None:
        self.function = None
        if error := self._raised:  # PySpark keeps it, and its frames lead to the query
            error.__traceback__ = error.__context__ = None
            error.args = ()


class Query:
    """A running query. With no `trigger`, it ends after the input that is there now."""

    def __init__(
        self, stream: DataFrame, log: QueryLog, trigger: float | None, on_batch: Callable[[DataFrame, int], None]
    ) -> None:
        self._failure: Exception | None = None
        self._connection: Any = None

        def guarded(frame: DataFrame, number: int) -> None:
            try:
                if self._connection is None:
                    self._connection = callback_connection(stream.sparkSession)
                on_batch(frame, number)
            except Exception as error:
                self._failure = error  # its class would not survive the way through Java
                raise Halted(error) from None

        hide_from_py4j()
        self._callback = _Callback(guarded)
        writer = stream.writeStream.foreachBatch(self._callback).option("checkpointLocation", log.uri)
        if trigger is None:
            writer = writer.trigger(availableNow=True)
        else:
            writer = writer.trigger(processingTime=f"{round(trigger * 1000)} milliseconds")
        try:
            self.handle = writer.start()
        except Exception as error:
            raise start_failure(error) from None

    @property
    def failed_at_once(self) -> bool:
        """Whether Spark itself gave up before it had finished a trigger."""
        return self._failure is None and self.handle._jsq.lastProgress() is None

    def has_ended(self) -> bool:
        """Returns whether the query has ended well, and raises if it has failed."""
        if self.handle.isActive:
            return False
        if error := self.handle.exception():
            raise self._failure or classify(self.handle._jsq.exception().get(), spark_message(error))
        return True

    def stop(self) -> None:
        with suppress(Exception):  # the JVM may be gone
            self.handle.stop()
            self._callback.take_back()
            if self._connection is not None:  # or each query would leave a socket and a thread behind
                self._connection.shutdown()
