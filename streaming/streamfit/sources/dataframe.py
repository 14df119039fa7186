"""A user's streaming DataFrame as a source. Only Spark's checkpoint can replay its batches, so that is kept in step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from streamfit.protocol.errors import ConfigError, InputError
from streamfit.protocol.ranges import DSTREAM, RANGE_LOG, Position
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.contract import ADOPT, StreamSource, Submit
from streamfit.sources.frames import columns_for
from streamfit.sources.query import Query
from streamfit.sources.upstream import Upstream
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit_connectors.records.contract import Column
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_QUERY_ID, _BATCH_ID = "sql.streaming.queryId", "streaming.sql.batchId"


class DataFrameSource(StreamSource):
    """Each batch is committed inside Spark's callback, and one that Spark repeats after a crash is skipped."""

    def __init__(self, upstream: Upstream, store: Store, log: QueryLog, trigger: float | None) -> None:
        self.name, self.lag_probe = upstream.name, upstream.lag_probe
        self._upstream = upstream
        self._store = store
        self._log = log
        self._trigger = trigger
        self._query: Query | None = None

    def validate(self, head: Manifest) -> None:
        self._require_same_history(head.position)
        self._upstream.validate(head.position)

    def require_labels(self, labels: Sequence[str], head: Manifest) -> None:
        for label in (each for each in labels if not columns_for(self._upstream.stream, [Column(each, "string")])):
            raise InputError(f"For `label`, the DataFrame has no column {label}.")

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        self._require_same_history(head.position)
        # A first batch that was planned and never committed is replayed, unless the source has been corrected.
        root, marker, name = self._store.root, f"spark/{head.position.generation}.source", (self.name or "").encode()
        if head.position.batch is None and (root.info(marker) is None or root.read(marker) != name):
            self._log.delete()
            root.delete(marker)
            root.create(marker, name)
        return ()

    def start(self, submit: Submit) -> None:
        stream = self._upstream.stream

        def on_batch(frame: DataFrame, number: int) -> None:
            query_id = stream.sparkSession.sparkContext.getLocalProperty(_QUERY_ID)
            position = Position(stream_id=query_id, source=self.name, batch=number)
            submit(PendingBatch(partial(self._plan, frame, position)))

        if self._query:
            self._query.stop()  # one that has failed still holds its callback
            self._upstream.require_source()
        self._query = Query(stream, self._log, self._trigger, on_batch)

    def poll(self) -> bool:
        assert self._query is not None
        return self._query.has_ended()

    def stop(self) -> None:
        if self._query:
            self._query.stop()
        self._upstream.close()

    def _plan(self, frame: DataFrame, position: Position, head: Manifest) -> Batch | None:
        before = head.position
        assert position.batch is not None
        if before.stream_id not in (None, position.stream_id):
            raise ConfigError(f"Spark's checkpoint at {self._log.uri} was replaced during the run. {ADOPT}")
        # The batch's jobs do not run on the callback's thread, and tasks such as transformWithState's need these.
        frame.sparkSession.sparkContext.setLocalProperty(_QUERY_ID, str(position.stream_id))
        frame.sparkSession.sparkContext.setLocalProperty(_BATCH_ID, str(position.batch))
        if position.batch == before.batch:
            frame.write.format("noop").mode("append").save()  # a state store commits only for a batch that is read
            return None
        if position.batch != before.next_batch:
            raise ConfigError(
                f"Spark offers batch {position.batch}, but the model needs batch {before.next_batch} next, so Spark's "
                f"checkpoint and the model's do not belong together. {ADOPT}"
            )
        position = position.model_copy(update={"end": self._upstream.end_of(position.batch)})
        return self._upstream.plan(frame, position, before)

    def _require_same_history(self, position: Position) -> None:
        # In this order, since a running driver commits the model first and Spark's batch after it.
        done, uri = self._log.last_committed(), self._store.root.uri
        if done is not None and done >= position.next_batch:
            position = self._store.head().position
        if position.batch is not None and (problem := self._mismatch(position, done)):
            raise ConfigError(f"{problem} Going on would skip or repeat input. Undo that, or else {ADOPT}")
        if position.batch is None and done is not None:
            raise ConfigError(
                f"Spark's checkpoint at {self._log.uri} has finished {done + 1} batches, but there is no model "
                f"that learned them. Restore {uri}/commits and parts, or delete {uri}/spark "
                "to train a new model from the start of the source."
            )

    def _mismatch(self, position: Position, done: int | None) -> str | None:
        found, planned = self._log.query_id(), self._log.last_planned()
        if position.stream_id in (DSTREAM, RANGE_LOG):
            kind = "DStream" if position.stream_id == DSTREAM else "`source`"
            return f"The model was trained from a {kind}, and this is a streaming DataFrame."
        if position.source and self.name and position.source != self.name:
            return f"The model was trained from {position.source}, and the source is now {self.name}."
        if found is None or planned is None:
            return f"The model has a commit, but Spark's checkpoint at {self._log.uri} is gone."
        if found != position.stream_id:
            return f"Spark's checkpoint at {self._log.uri} belongs to another query than the model does."
        if planned + 1 < position.next_batch:
            return f"The model has learned batch {position.batch}, but Spark's checkpoint ends at {planned}."
        if done is not None and done >= position.next_batch:
            return f"Spark has finished batch {done}, but the model's last commit is of batch {position.batch}."
        return None
