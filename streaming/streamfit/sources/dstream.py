"""Spark's older DStreams. No batch time is applied twice, which is all that they allow."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from streamfit.cluster.halt import Halted
from streamfit.cluster.jobs import spark_message
from streamfit.ingest import objects
from streamfit.ingest.routing import BatchRouting
from streamfit.observability.lag import LagProbe
from streamfit.protocol.errors import ConfigError, StreamfitError
from streamfit.sources.batch import Batch, PendingBatch
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.directory import is_finished, relative_name
from streamfit.sources.files.lag import DirectoryLagProbe
from streamfit.sources.files.tables import TableGuard, TableOffer, commit_states, find_tables
from streamfit.store.manifest import Manifest, Position
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.filesystems.locations import open_folder, without_globs
from streamfit_connectors.records.contract import Column, Format

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import SparkSession

_REMEMBERED_MS = 60_000
_SAMPLE = 1000
_IGNORE_MISSING = "spark.files.ignoreMissingFiles"
_live: dict[str, DStreamFeed] = {}
"""Spark checkpoints the function that it calls, so that function can hold only a name for its feed."""


def forward(stream: Any, name: str) -> None:
    def on_rdd(when: datetime, rdd: RDD[Any]) -> None:
        from streamfit.sources import dstream as dstreams

        if feed := dstreams._live.get(name):
            feed.on_rdd(round(when.timestamp() * 1000), rdd)
        else:
            raise RuntimeError(f"No Trainer with the checkpoint {name} is attached to this DStream.")

    stream.foreachRDD(on_rdd)


def text_file_context(spark: SparkSession, folder: Folder, trigger: float, checkpoint: str, name: str) -> Any:
    """Recovers from Spark's checkpoint if there is one, and then runs the batch times that were missed."""
    from pyspark.streaming import StreamingContext

    def create() -> Any:
        context = StreamingContext(spark.sparkContext, trigger)  # type: ignore[arg-type]
        context.checkpoint(checkpoint)
        forward(context.textFileStream(without_globs(folder.uri)), name)
        return context

    return StreamingContext.getOrCreate(checkpoint, create)


class DStreamFeed:
    def __init__(
        self,
        spark: SparkSession,
        name: str,
        connect: Callable[[], Any],
        decoding: Decoding,
        folder: Folder | None,
        owned: bool,
        until_idle: bool,
    ) -> None:
        """`connect` gives the StreamingContext, whose output has been forwarded to `name`."""
        self.trigger = 0.0
        self.gauge: LagProbe | None = None
        if folder:
            committed = commit_states(spark, folder, follows_sink=False)
            self.gauge = DirectoryLagProbe(folder, is_finished, self._newly_trained, committed, self._missed)
        self._guard = TableGuard(find_tables(spark, folder), folder, None) if folder else None
        self._restore_conf = ExitStack()
        self.source = folder.uri if folder else None
        self._spark = spark
        self._name = name
        self._connect = connect
        self._decoding = decoding
        self._folder = folder
        self._owned = owned
        self._until_idle = until_idle
        self._context: Any = None
        self._started_ms = round(time.time() * 1000)
        self._resumed = False
        self._done_ms = 0
        self._trained: list[str] = []
        self._caught_up = False

    def check(self, head: Manifest) -> None:
        source = self.source
        if head.position.stream_id not in (None, "dstream") or head.position.source not in (
            None,
            source or head.position.source,
        ):
            raise ConfigError(
                f"The model was trained from another stream ({head.position.source or 'a DataFrame'}). "
                "`streamfit adopt` keeps the model and starts the stream afresh."
            )

    def prepare(self, head: Manifest) -> None:
        self.check(head)
        self._resumed = head.position.batch is not None

    def start(self, accept: Callable[[PendingBatch], None]) -> None:
        self._accept = accept
        _live[self._name] = self
        if self._owned:
            self._pass_over_hidden_files()
        self._context = self._connect()
        if self._owned:
            self.drive()

    def catch_up(self, head: Manifest) -> PendingBatch | None:
        if not (self._guard and self._folder):
            return None
        return self._guard.catch_up(head, partial(self._file_batch, self._folder, ()))

    def drive(self) -> None:
        if self._context is not None and self._state() == "INITIALIZED":
            self._context.start()

    def has_ended(self) -> bool:
        if self._state() == "INITIALIZED":
            return False
        try:
            stopped = self._context.awaitTerminationOrTimeout(0.001)
        except Exception as error:
            raise StreamfitError(f"The DStream failed: {spark_message(error)}") from None
        return bool(stopped) or (self._until_idle and self._caught_up)

    def stop(self) -> None:
        if self._context is not None:
            with suppress(Exception):  # the JVM may be gone
                self._context.stop(stopSparkContext=False, stopGraceFully=False)
        with suppress(Exception):
            self._restore_conf.close()
        if _live.get(self._name) is self:
            del _live[self._name]

    def on_rdd(self, time_ms: int, rdd: RDD[Any]) -> None:
        position = Position(stream_id="dstream", source=self.source, batch=time_ms)
        if (uris := _text_files(rdd)) is not None:
            self._pass_over_hidden_files()
        if uris is None and rdd.getNumPartitions():
            if self._decoding.transform:
                raise ConfigError("`transform` takes DataFrames. Map the DStream instead.")
            self._offer(
                PendingBatch(time_ms, lambda _: ObjectBatch(position, rdd, self._decoding.decoder), consecutive=False)
            )
        elif uris:
            folder = self._folder or open_folder(uris[0].rpartition("/")[0], self._spark.sparkContext)
            if names := sorted(filter(is_finished, (relative_name(folder, uri) for uri in uris))):
                kind = TableOffer if self._guard and self._guard.governs(names) else PendingBatch
                self._offer(kind(time_ms, partial(self._file_batch, folder, names, position), consecutive=False))
                self._trained += names
        else:
            self._caught_up = time_ms >= self._started_ms
        self._done_ms = time_ms

    def _file_batch(self, folder: Folder, names: Sequence[str], position: Position, head: Manifest) -> Batch:
        if self._guard:
            names, position = self._guard.admit(names, position, head)
        return FileBatch(position, self._decoding, head, self._spark, folder, names)

    def _pass_over_hidden_files(self) -> None:
        """textFileStream lists names such as `_metadata` and `_SUCCESS`, and fails when Hadoop calls them missing.

        Only the context's own setting prevents that. A file that is really missing is still rejected by name.
        """
        conf = self._spark.sparkContext._jsc.sc().conf()
        if not conf.contains(_IGNORE_MISSING):
            conf.set(_IGNORE_MISSING, "true")
            self._restore_conf.callback(conf.remove, _IGNORE_MISSING)

    def _offer(self, offer: PendingBatch) -> None:
        try:
            self._accept(offer)
        except Halted:
            raise RuntimeError("streamfit is stopping, so this batch was not trained.") from None

    def _state(self) -> str:
        return self._context._jssc.getState().toString()

    def _newly_trained(self, _: Manifest) -> dict[str, None]:
        names = self._trained[:]
        del self._trained[: len(names)]
        return dict.fromkeys(names)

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
    def __init__(self, position: Position, rdd: RDD[Any], decoder: Format) -> None:
        super().__init__(position)
        self._rdd = rdd
        self._decoder = decoder

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        decoder = self._decoder
        samples = self._rdd.mapPartitions(lambda elements: [objects.infer(list(islice(elements, _SAMPLE)), decoder)])
        return next(filter(None, samples.collect()), [])

    def stage(self, table: BatchRouting) -> None:
        self._rdd.foreachPartition(partial(objects.send_objects, decoder=self._decoder, routing=table))
