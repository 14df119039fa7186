"""What sources share whose batches are logged, and can be read again without Spark's stream."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.observability.lag import LagProbe
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.ranges import DSTREAM, RANGE_LOG, Position
from streamfit.sources.backfill import Backfill, BackfillLagProbe
from streamfit.sources.batch import Batch, EmptyBatch, PendingBatch, for_source, require_labels
from streamfit.sources.contract import ADOPT, StreamSource, Submit
from streamfit.sources.decoding import Decoding
from streamfit.sources.exclusions import is_wholly_excluded, without_excluded
from streamfit.sources.query import Query
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit.store.ranges import RangeLog
from streamfit.store.reader import Store
from streamfit_connectors.spark.logs import QueryLog
from streamfit_connectors.spark.sessions import clone_session

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger("streamfit")

Piece = dict[str, Any]
"""The fields of a `Position` that name some input."""

_BUSY_AT_MOST = 0.2
"""Of the time, which spaces out the listings of a huge directory."""
_MANAGER_KEY = "spark.sql.streaming.checkpointFileManagerClass"
_MANAGERS = [
    f"org.apache.spark.sql.execution.streaming.{package}FileSystemBasedCheckpointFileManager"
    for package in ("", "checkpointing.")  # it moved in Spark 4.1
]


class ReplayableSource(StreamSource):
    """A source for which Structured Streaming only finds new input. Its checkpoint is a cache of the range log."""

    ranges: RangeLog

    def __init__(
        self,
        spark: SparkSession,
        decoding: Decoding,
        store: Store,
        generation: int,
        trigger: float | None,
        backfill: Backfill | None,
    ) -> None:
        self.backfill = backfill
        self.label_name: str | None = None
        """Set for a source of late labels. It shares the events' range log, in which it has that name."""
        self.is_joined = False
        """Whether a `JoinedSource` takes its input, through `look` in place of Spark's stream."""
        self.is_selective = decoding.transform is not None
        """Whether it may pass over some of what its place holds."""
        self._store = store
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

    def read_log(self, head: Manifest, token: FencingToken, whole: bool = False) -> list[Position]:
        """Opens the range log, and returns the ranges that this source needs, or with `whole` all that it has."""
        raise NotImplementedError

    def follow(self, head: Manifest, ranges: Sequence[Position], token: FencingToken) -> list[Position]:
        """Goes on from the newest of the logged ranges, and returns those that `head` lacks."""
        later = [each for each in ranges if each.next_batch > head.position.next_batch]
        self._last = later[-1] if later else head.position
        if self.backfill:
            self.backfill.resume(head, self._last, ranges)
        return later

    def look(self) -> list[Piece]:
        """Asks the source for all its new input, and cuts that into batches. It changes nothing until `took`."""
        raise NotImplementedError

    def rest(self) -> Piece:
        """Stays where the newest range has ended."""
        raise NotImplementedError

    def took(self, position: Position) -> None:
        """Learns of a new range."""
        self._last = position

    def require_reachable(self) -> None:
        """Raises a transient error where planning would take an outage for input that has gone."""

    def _open_stream(self) -> tuple[DataFrame, QueryLog]:
        """Returns a stream that goes on from the newest range, and the place for its checkpoint."""
        raise NotImplementedError

    def _discover(self, log: QueryLog, number: int, frame: DataFrame) -> None:
        """Submits whatever is new in one of Spark's batches."""
        raise NotImplementedError

    def sample_of_stream(self, head: Manifest, is_latest: bool) -> Batch | None:
        """Returns a batch of the live source's oldest or newest input."""
        raise NotImplementedError

    def _pinned_start(self) -> Any:
        """Returns the offsets at which the stream is to begin, if they would be others after a backfill."""
        return None

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        return list(map(self._pending, self.follow(head, self.read_log(head, token), token)))

    def validate(self, head: Manifest) -> None:
        position = head.position
        if self.backfill:
            self.backfill.validate(head)
        if position.backfill:
            self._require_history(head)
            return
        if position.stream_id == DSTREAM:
            problem = "The model was trained from a DStream, and this is a Structured Streaming source."
        elif position.batch is not None and position.source != self.name:
            problem = (
                f"The model was trained from {position.source or 'a DataFrame'}, and the source is now {self.name}."
            )
        else:
            return
        raise ConfigError(f"{problem} Going on would skip or repeat input. Undo that, or else {ADOPT}")

    def sample(self, head: Manifest) -> Batch | None:
        if self.backfill and self.backfill.is_due(head, head.position):
            return self.backfill.sample(head)
        return self.sample_of_stream(for_source(head, self.name), is_latest=False)

    def latest(self, head: Manifest) -> Batch | None:
        if self.backfill and self.backfill.is_due(head, head.position):
            return self.backfill.sample(head)
        return self.sample_of_stream(for_source(head, self.name), is_latest=True)

    def require_labels(self, labels: Sequence[str], head: Manifest) -> None:
        if (batch := self.sample(head)) and not batch.transform:
            require_labels(batch.fields(labels, 0, extended=True), labels)

    def start(self, submit: Submit) -> None:
        def on_batch(frame: DataFrame, number: int) -> None:
            with self._planning:
                if self._query is query:  # a callback may outlive its query
                    self._discover(query_log, number, frame)

        if self._query:  # it outlives a failure of `poll`. Its callback may want the lock, and stopping waits for that.
            self._query.stop()
        with self._planning:
            self._submit = submit
            if self.backfill and self.backfill.has_more:
                return
            stream, query_log = self._open_stream()
            query = self._query = Query(stream, query_log, self._trigger, on_batch)

    def poll(self) -> bool:
        if self._query:
            return self._poll_stream(self._query)
        for position in self.history():
            self._submit_range(position)
        self.start(self._submit)
        return False

    def history(self) -> Iterator[Position]:
        """Yields the backfill's ranges that are left. Each must be taken before the next."""
        while self.backfill and self.backfill.has_more:
            start = self._last.end or self._pinned_start()
            position = self.next_range(**self.backfill.take(self._last.next_batch), start=start, end=start)
            yield position.model_copy(update={"source": self.backfill.name})

    def _poll_stream(self, query: Query) -> bool:
        return query.has_ended()

    def stop(self) -> None:
        if self._query:
            self._query.stop()

    def _with_backfill(self, probe: LagProbe) -> LagProbe:
        return BackfillLagProbe(self.backfill, probe) if self.backfill else probe

    def _require_history(self, head: Manifest) -> None:
        logged = {each.source for each in self.ranges.peek(head.position.next_batch) if each.backfill}
        if lacking := logged - {self.backfill and self.backfill.name}:
            raise ConfigError(f"Batches of {lacking.pop()} are still to be trained. Put its [backfill] back for now.")
        if head.position.is_in_backfill and not self.backfill:
            log.warning("The rest of the history in %s is left out, as [backfill] has gone.", head.position.source)

    def _open_log(self, head: Manifest, token: FencingToken, since: int) -> list[Position]:
        sources = {self.name, (self.backfill or self).name}
        is_to_begin = self.backfill and head.position.batch is None and self.backfill.is_due(head, head.position)
        if is_to_begin and not any(each.backfill for each in self.ranges.peek(0)):
            sources.clear()  # what a run without the backfill has logged would come before it
        return self.ranges.open(token, head.position, sources, since)

    def _read_offset_log(self, head: Manifest, token: FencingToken, whole: bool) -> list[Position]:
        """`read_log` for a source whose newest range alone says how far it has read."""
        since = self.ranges.oldest(head.position.next_batch) if whole else head.position.next_batch
        return self._open_log(head, token, 0 if head.position.is_in_backfill else since)

    def next_range(self, **fields: Any) -> Position:
        last = self._last
        return Position(
            generation=last.generation, stream_id=RANGE_LOG, source=self.name, batch=last.next_batch, **fields
        )

    def _submit_range(self, position: Position) -> None:
        self.took(position)
        self._submit(self._pending(position))

    def _pending(self, position: Position) -> PendingBatch:
        return PendingBatch(partial(self.plan_logged, position), position)

    def plan_logged(self, position: Position, head: Manifest) -> Batch:
        wanted = without_excluded(position, head.exclusions)
        plan = self.backfill.plan if position.backfill and self.backfill else self.plan
        is_empty = is_wholly_excluded(position, head.exclusions)
        batch = EmptyBatch(wanted) if is_empty else plan(wanted, for_source(head, position.source))
        batch.passed_over += sorted({each.name for each in position.files} - {each.name for each in wanted.files})
        return batch


def next_look(started: float, trigger: float | None) -> float:
    """Returns when the driver may ask a source again, after a look that began at `started` and has just ended."""
    return started + max(trigger or 0, (time.monotonic() - started) / _BUSY_AT_MOST)


def _own_session(spark: SparkSession, is_local: bool) -> SparkSession:
    """Returns a copy of the user's session, with settings that suit a stream which only plans."""
    session = clone_session(spark)
    # Spark would run a task for each file of a batch, only to look at its size.
    session.conf.set("spark.sql.sources.parallelPartitionDiscovery.parallelism", spark.sparkContext.defaultParallelism)
    if is_local and not spark.conf.get(_MANAGER_KEY, None):
        # The usual one starts several processes for each entry. This one also checks the name and then renames.
        loader = spark._jsparkSession.sharedState().jarClassLoader()
        for name in (name for name in _MANAGERS if loader.getResource(f"{name.replace('.', '/')}.class")):
            session.conf.set(_MANAGER_KEY, name)
    return session
