"""Spark's older DStreams. No batch time is applied twice, which is all that they allow."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from streamfit.cluster.halt import Halted
from streamfit.cluster.jobs import spark_message
from streamfit.ingest import objects
from streamfit.ingest.routing import BatchRouting
from streamfit.protocol.errors import ConfigError, StreamfitError
from streamfit.protocol.ranges import DSTREAM, Position
from streamfit.sources import rdds
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.contract import ADOPT, StreamSource, Submit
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.directory import is_finished
from streamfit.sources.files.lag import DirectoryLagProbe
from streamfit.sources.files.selection import Selection, path_order
from streamfit.sources.files.tables import RECHECK_SECONDS, TableGuard, commit_states, find_tables
from streamfit.store.fencing import FencingToken
from streamfit.store.manifest import Manifest
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder, relative_to, without_globs
from streamfit_connectors.records.contract import Column, Format

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import SparkSession

_REMEMBERED_MS = 60_000
_SAMPLE = 1000
_SAMPLE_FILES = 10
_IGNORE_MISSING = "spark.files.ignoreMissingFiles"


class DStreamSource(StreamSource):
    """A user's DStream, or else a textFileStream of `folder`, whose StreamingContext is checkpointed."""

    def __init__(
        self,
        spark: SparkSession,
        stream: Any,
        decoding: Decoding,
        root: Folder,
        folder: Folder | None,
        interval: float,
        until_idle: bool,
        selection: Selection | None,
    ) -> None:
        self._selection = selection
        self._accepts = selection.accepts if selection else is_finished
        self._trained: dict[str, int] = {}
        self._guard = None
        if folder:
            self.name, committed = folder.uri, commit_states(spark, folder, may_follow_sink=False)
            self.lag_probe = DirectoryLagProbe(
                folder, self._accepts, lambda _, name: self._trained.get(name), committed, self._missed
            )
            self._guard = TableGuard(find_tables(spark, folder), folder, None)
        self._restore_conf = ExitStack()
        self._spark = spark
        self._stream = stream
        self._root = root
        self._decoding = decoding
        self._folder = folder
        self._interval = interval
        self._until_idle = until_idle
        self._context: Any = None
        self._started_ms = round(time.time() * 1000)
        self._done_ms = 0
        self._caught_up = False
        self._next_recheck = 0.0

    def validate(self, head: Manifest) -> None:
        position = head.position
        if position.stream_id not in (None, DSTREAM) or len({position.source, self.name} - {None}) > 1:
            raise ConfigError(
                f"The model was trained from another stream ({position.source or 'a DataFrame'}). {ADOPT}"
            )

    def sample(self, head: Manifest) -> Batch | None:
        if self._stream is not None or not (self._guard and self._folder and self._selection):
            return None
        names = self._selection.listed(self._folder, self._guard)[:_SAMPLE_FILES]
        return FileBatch(Position(), self._decoding, head, self._spark, self._folder, names) if names else None

    def resume(self, head: Manifest, token: FencingToken) -> Sequence[PendingBatch]:
        self.validate(head)
        self._last, self._resumed = head.position, head.position.batch is not None
        return ()

    def start(self, submit: Submit) -> None:
        self._submit = submit
        rdds.receivers[self._root.uri] = self
        if self._stream is None:
            self._pass_over_hidden_files()
            self._context = self._text_file_context()
            self.drive()
        else:
            rdds.forward(self._stream, self._root.uri)
            self._context = self._stream.context()

    def drive(self) -> None:
        if self._context is not None and self._state() == "INITIALIZED":
            self._context.start()

    def poll(self) -> bool:
        if self._state() == "INITIALIZED":
            return False
        try:
            has_ended = bool(self._context.awaitTerminationOrTimeout(0.001)) or (self._until_idle and self._caught_up)
        except Exception as error:
            raise StreamfitError(f"The DStream failed: {spark_message(error)}") from None
        if (
            self._guard
            and self._folder
            and self._last.deferred
            and (has_ended or time.monotonic() > self._next_recheck)
        ):
            self._next_recheck = time.monotonic() + RECHECK_SECONDS
            with suppress(OSError):  # lag shows it, and the next look may succeed
                if self._guard.has_ready(self._last):  # a table's commit gives Spark no new file
                    self._submit(PendingBatch(partial(self._plan_files, self._folder, (), None)))
        return has_ended

    def stop(self) -> None:
        if self._context is not None:
            with suppress(Exception):  # the JVM may be gone
                self._context.stop(stopSparkContext=False, stopGraceFully=False)
        with suppress(Exception):
            self._restore_conf.close()
        if rdds.receivers.get(self._root.uri) is self:
            del rdds.receivers[self._root.uri]

    def on_rdd(self, time_ms: int, rdd: RDD[Any]) -> None:
        position = Position(stream_id=DSTREAM, source=self.name, batch=time_ms)
        if (uris := _text_files(rdd)) is not None:
            self._pass_over_hidden_files()
        if uris is None and rdd.getNumPartitions():
            if self._decoding.transform:
                raise ConfigError("`transform` takes DataFrames. Map the DStream instead.")
            self._submit_once(position, lambda _: ObjectBatch(position, rdd, self._decoding.decoder))
        elif uris:
            order = path_order if self._selection and self._selection.is_by_path else str
            folder = self._folder or open_folder(uris[0].rpartition("/")[0], self._spark.sparkContext)
            if names := sorted(filter(self._accepts, (relative_to(folder.uri, uri) for uri in uris)), key=order):
                self._submit_once(position, partial(self._plan_files, folder, names, position))
                self._trained.update(dict.fromkeys(names if self.lag_probe else (), 0))
        else:
            self._caught_up = time_ms >= self._started_ms
        self._done_ms = time_ms

    def _submit_once(self, position: Position, plan: Callable[[Manifest], Batch]) -> None:
        """Spark repeats batch times after a crash, and the model skips those that it has."""
        try:
            self._submit(
                PendingBatch(lambda head: plan(head) if position.next_batch > head.position.next_batch else None)
            )
        except Halted:
            raise RuntimeError("streamfit is stopping, so this batch was not trained.") from None

    def _plan_files(self, folder: Folder, names: Sequence[str], position: Position | None, head: Manifest) -> Batch:
        position = position or head.position
        if self._guard:
            names, deferred = self._guard.admit(names, head.position)
            position = self._last = position.model_copy(update={"deferred": deferred})
        batch = FileBatch(position, self._decoding, head, self._spark, folder, names)
        batch.commits_when_empty = position.deferred != head.position.deferred
        return batch

    def _text_file_context(self) -> Any:
        """Recovers from Spark's checkpoint if there is one, and then runs the batch times that were missed."""
        from pyspark.streaming import StreamingContext

        checkpoint = f"{self._root.uri}/spark/dstream-{self._last.generation}"

        def create() -> Any:
            context = StreamingContext(self._spark.sparkContext, self._interval)  # type: ignore[arg-type]
            context.checkpoint(checkpoint)
            rdds.forward(context.textFileStream(without_globs(str(self.name))), self._root.uri)
            return context

        warnings.filterwarnings("ignore", "DStream is deprecated", FutureWarning)
        rdds.accept_earlier_checkpoints()
        return StreamingContext.getOrCreate(checkpoint, create)

    def _pass_over_hidden_files(self) -> None:
        """textFileStream lists names such as `_metadata` and `_SUCCESS`, and fails when Hadoop calls them missing.

        Only the context's own setting prevents that. A file that is really missing is still rejected by name.
        """
        conf = self._spark.sparkContext._jsc.sc().conf()
        if not conf.contains(_IGNORE_MISSING):
            conf.set(_IGNORE_MISSING, "true")
            self._restore_conf.callback(conf.remove, _IGNORE_MISSING)

    def _state(self) -> str:
        return self._context._jssc.getState().toString()

    def _missed(self, modified_ms: int) -> bool | None:
        """Nothing records which files an earlier run trained, so those from before this one cannot be judged."""
        if modified_ms < self._started_ms:
            return None if self._resumed else True
        return modified_ms < self._done_ms - _REMEMBERED_MS


def _text_files(rdd: RDD[Any]) -> list[str] | None:
    """The files behind an untouched textFileStream, which can then be read whole, with their headers."""
    mapped: Any = rdd._jrdd.rdd()
    if mapped.getClass().getSimpleName() != "MapPartitionsRDD":
        return None
    union = mapped.dependencies().head().rdd()
    if union.getClass().getSimpleName() != "UnionRDD":
        return None
    files = list(map(union.rdds().apply, range(union.rdds().size())))
    return (
        [each.name() for each in files]
        if all(each.getClass().getSimpleName() == "NewHadoopRDD" for each in files)
        else None
    )


class ObjectBatch(Batch):
    """An RDD of Python objects."""

    def __init__(self, position: Position, rdd: RDD[Any], decoder: Format) -> None:
        super().__init__(position)
        self.commits_when_empty = False
        self._rdd = rdd
        self._decoder = decoder

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        decoder = self._decoder
        samples = self._rdd.mapPartitions(lambda elements: [objects.infer(list(islice(elements, _SAMPLE)), decoder)])
        return next(filter(None, samples.collect()), [])

    def send(self, routing: BatchRouting) -> None:
        self._rdd.foreachPartition(partial(objects.send_objects, decoder=self._decoder, routing=routing))
