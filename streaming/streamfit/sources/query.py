"""Runs a Structured Streaming query, and keeps Spark's checkpoint and the model's in step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamfit.cluster.jobs import spark_message
from streamfit.observability.lag import LagProbe
from streamfit.protocol.errors import ConfigError
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.query_errors import classify, start_failure
from streamfit.store.manifest import Manifest, Position
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_ADOPT = "`streamfit adopt` keeps the model and starts the stream afresh."


def log_folder(generation: int) -> str:
    return f"spark/{generation}"


@dataclass(frozen=True)
class StreamSource:
    """A streaming DataFrame, and what is known of its source."""

    stream: DataFrame
    plan: Callable[[DataFrame, Position, Manifest], Batch]
    source: str | None = None
    gauge: LagProbe | None = None
    check: Callable[[Manifest], None] = lambda head: None
    may_hold_state: bool = False
    catch_up: Callable[[Manifest], PendingBatch | None] = lambda head: None


class StructuredFeed:
    def __init__(self, reading: StreamSource, root: Folder, log: QueryLog, trigger: float, until_idle: bool) -> None:
        self.gauge = reading.gauge
        self.trigger = trigger
        self.source = reading.source
        self._reading = reading
        self._root = root
        self._log = log
        self._until_idle = until_idle
        self._query: Any = None

    def check(self, head: Manifest) -> None:
        self._require_same_history(head.position)
        self._reading.check(head)

    def prepare(self, head: Manifest) -> None:
        self._require_same_history(head.position)
        if head.position.batch is None:
            self._start_afresh(head)

    def catch_up(self, head: Manifest) -> PendingBatch | None:
        return self._reading.catch_up(head)

    def start(self, accept: Callable[[PendingBatch], None]) -> None:
        reading = self._reading
        if self._query is not None and reading.gauge:
            reading.gauge.require_source()
        context = reading.stream.sparkSession.sparkContext

        def on_batch(frame: DataFrame, number: int) -> None:
            query_id = context.getLocalProperty("sql.streaming.queryId")
            position = Position(stream_id=query_id, source=reading.source, batch=number)

            def plan(head: Manifest) -> Batch:
                if head.position.stream_id not in (None, query_id):
                    raise ConfigError(f"Spark's checkpoint at {self._log.uri} was replaced during the run. {_ADOPT}")
                return reading.plan(frame, position, head)

            def drain() -> None:
                if reading.may_hold_state:  # the state store commits only for a batch that is read
                    frame.write.format("noop").mode("append").save()

            accept(PendingBatch(number, plan, skip=drain))

        writer = reading.stream.writeStream.foreachBatch(on_batch).option("checkpointLocation", self._log.uri)
        if self._until_idle:
            writer = writer.trigger(availableNow=True)
        else:
            writer = writer.trigger(processingTime=f"{round(self.trigger * 1000)} milliseconds")
        try:
            self._query = writer.start()
        except Exception as error:
            raise start_failure(error) from None

    def drive(self) -> None:
        pass

    def has_ended(self) -> bool:
        if self._query is None or self._query.isActive:
            return False
        if error := self._query.exception():
            raise classify(self._query._jsq.exception().get(), spark_message(error))
        return True

    def stop(self) -> None:
        if self._query is not None:
            with suppress(Exception):  # the JVM may be gone
                self._query.stop()

    def _require_same_history(self, position: Position) -> None:
        # In this order, since a running driver commits the model first and Spark's batch after it.
        done = self._log.last_committed()
        if done is not None and (position.batch is None or done > position.batch):
            position = Store(self._root).head().position
        if position.batch is not None:
            self._require_same_stream(position, done)
        elif done is not None:
            raise ConfigError(
                f"Spark's checkpoint at {self._log.uri} has finished {done + 1} batches, but there is no model "
                f"that learned them. Restore {self._root.uri}/commits and parts, or delete {self._root.uri}/spark "
                "to train a new model from the start of the source."
            )

    def _start_afresh(self, head: Manifest) -> None:
        # A first batch that was planned and never committed is replayed, unless the source has been corrected.
        marker = f"{log_folder(head.position.generation)}.source"
        source = (self._reading.source or "").encode()
        if self._root.info(marker) is None or self._root.read(marker) != source:
            self._log.delete()
            self._root.delete(marker)
            self._root.create(marker, source)

    def _require_same_stream(self, position: Position, done: int | None) -> None:
        assert position.batch is not None
        found, planned = self._log.query_id(), self._log.last_planned()
        if position.stream_id == "dstream":
            problem = "The model was trained from a DStream, and this is a Structured Streaming source."
        elif position.source and self._reading.source and position.source != self._reading.source:
            problem = f"The model was trained from {position.source}, and the source is now {self._reading.source}."
        elif found is None or planned is None:
            problem = f"The model has a commit, but Spark's checkpoint at {self._log.uri} is gone."
        elif found != position.stream_id:
            problem = f"Spark's checkpoint at {self._log.uri} belongs to another query than the model does."
        elif planned < position.batch:
            problem = f"The model has learned batch {position.batch}, but Spark's checkpoint ends at {planned}."
        elif done is not None and done > position.batch:
            problem = f"Spark has finished batch {done}, but the model's last commit is of batch {position.batch}."
        else:
            return
        raise ConfigError(f"{problem} Going on would skip or repeat input. Undo that, or else {_ADOPT}")
