"""What sources share whose batches are logged, and can be read again without Spark's stream."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import DSTREAM, RANGE_LOG, Position
from streamfit.sources.batch import Batch, PendingBatch, require_labels
from streamfit.sources.contract import ADOPT, StreamSource, Submit
from streamfit.sources.decoding import Decoding
from streamfit.sources.query import Query
from streamfit.store.manifest import Manifest
from streamfit.store.ranges import RangeLog
from streamfit.store.reader import Store
from streamfit_connectors.spark.logs import QueryLog

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_MANAGER_KEY = "spark.sql.streaming.checkpointFileManagerClass"
_MANAGERS = [
    f"org.apache.spark.sql.execution.streaming.{package}FileSystemBasedCheckpointFileManager"
    for package in ("", "checkpointing.")  # it moved in Spark 4.1
]


class ReplayableSource(StreamSource):
    """A source for which Structured Streaming only finds new input. Its checkpoint is a cache of the range log."""

    ranges: RangeLog

    def __init__(
        self, spark: SparkSession, decoding: Decoding, store: Store, generation: int, trigger: float | None
    ) -> None:
        self.ranges = RangeLog(store, generation)
        self._root = store.root
        self._spark = _own_session(spark, is_local=store.root.local_path("") is not None)
        self._decoding = decoding
        self._trigger = trigger
        self._last = Position(generation=generation)
        """The newest range that has been submitted."""
        self._query: Query | None = None
        self._planning = threading.Lock()

    def plan(self, position: Position, head: Manifest) -> Batch:
        """Returns the splits of a logged range. `head` describes the model just before it."""
        raise NotImplementedError

    def _open_stream(self) -> tuple[DataFrame, QueryLog]:
        """Returns a stream that goes on from the newest range, and the place for its checkpoint."""
        raise NotImplementedError

    def _discover(self, log: QueryLog, number: int, frame: DataFrame) -> None:
        """Submits whatever is new in one of Spark's batches."""
        raise NotImplementedError

    def validate(self, head: Manifest) -> None:
        position = head.position
        if position.stream_id == DSTREAM:
            problem = "The model was trained from a DStream, and this is a Structured Streaming source."
        elif position.batch is not None and position.source != self.name:
            problem = (
                f"The model was trained from {position.source or 'a DataFrame'}, and the source is now {self.name}."
            )
        else:
            return
        raise ConfigError(f"{problem} Going on would skip or repeat input. Undo that, or else {ADOPT}")

    def require_labels(self, labels: Sequence[str], head: Manifest) -> None:
        if not self._decoding.transform and (batch := self.sample(head)):
            require_labels(batch.fields(labels, 0, extended=True), labels)

    def start(self, submit: Submit) -> None:
        def on_batch(frame: DataFrame, number: int) -> None:
            with self._planning:
                if self._query is query:  # a callback may outlive its query
                    self._discover(log, number, frame)

        if self._query:  # it outlives a failure of `poll`. Its callback may want the lock, and stopping waits for that.
            self._query.stop()
        with self._planning:
            self._submit = submit
            stream, log = self._open_stream()
            query = self._query = Query(stream, log, self._trigger, on_batch)

    def poll(self) -> bool:
        assert self._query is not None
        return self._query.has_ended()

    def stop(self) -> None:
        if self._query:
            self._query.stop()

    def _backlog(self, head: Manifest, ranges: Sequence[Position]) -> list[PendingBatch]:
        """Goes on from the newest of the logged ranges, and returns those that `head` lacks."""
        later = [each for each in ranges if each.next_batch > head.position.next_batch]
        self._last = later[-1] if later else head.position
        return list(map(self._pending, later))

    def _next_range(self, **fields: Any) -> Position:
        last = self._last
        return Position(
            generation=last.generation, stream_id=RANGE_LOG, source=self.name, batch=last.next_batch, **fields
        )

    def _submit_range(self, position: Position) -> None:
        self._last = position
        self._submit(self._pending(position))

    def _pending(self, position: Position) -> PendingBatch:
        return PendingBatch(partial(self.plan, position), position)


def _own_session(spark: SparkSession, is_local: bool) -> SparkSession:
    """Returns a copy of the user's session, with settings that suit a stream which only plans."""
    session = type(spark)(spark.sparkContext, spark._jsparkSession.cloneSession())
    # Spark would run a task for each file of a batch, only to look at its size.
    session.conf.set("spark.sql.sources.parallelPartitionDiscovery.parallelism", spark.sparkContext.defaultParallelism)
    if is_local and not spark.conf.get(_MANAGER_KEY, None):
        # The usual one starts several processes for each entry. This one also checks the name and then renames.
        loader = spark._jsparkSession.sharedState().jarClassLoader()
        for name in (name for name in _MANAGERS if loader.getResource(f"{name.replace('.', '/')}.class")):
            session.conf.set(_MANAGER_KEY, name)
    return session
