"""Plans a batch of dropped files. The splits depend on the files alone, never on the cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from streamfit.checkpoints.manifest import Manifest, Position
from streamfit.driver.feeds.contents import contents, local_tasks
from streamfit.driver.feeds.decoding import DecodedBatch, Decoding
from streamfit.driver.feeds.frames import for_each_partition
from streamfit.errors import ClusterError
from streamfit.tasks import files
from streamfit.tasks.dealing import Key, Seal, Table
from streamfit.tasks.files import FileSplit
from streamfit.tasks.frames import DECODED, spark_schema
from streamfit_connectors.filesystems.contract import Folder
from streamfit_connectors.records.contract import Cause, Column, Reject
from streamfit_connectors.records.names import find_column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

SPLIT_BYTES = 16 << 20
LOST = Reject(None, Cause.LOST_FILE, "the file was removed after Spark had listed it, and before it was trained")


class FileBatch(DecodedBatch):
    def __init__(
        self,
        position: Position,
        decoding: Decoding,
        head: Manifest,
        spark: SparkSession,
        folder: Folder,
        names: Sequence[str],
    ) -> None:
        super().__init__(position, decoding, head)
        self._spark = spark
        self._folder = folder
        self._splits: list[FileSplit] = []
        self._present: list[str] = []
        for name in names:
            self._plan(name)

    def _plan(self, name: str) -> None:
        uri = f"{self._folder.uri}/{name}"
        info = self._folder.info(name)
        if info is None or not info.size:
            self.own_rejects.reject(LOST if info is None else Reject(None, Cause.EMPTY, "the file is empty"), uri)
            return
        self._present.append(name)
        local = self._folder.local_path(name)
        pieces = max(round(info.size / SPLIT_BYTES), 1)
        for piece in range(pieces):
            span = (info.size * piece // pieces, info.size * (piece + 1) // pieces)
            self._splits.append(FileSplit(len(self._splits), uri, info.size, span, str(local) if local else None))

    def _infer(self, labels: Sequence[str]) -> list[Column]:
        """A stray file must not decide, so one that has the labels is preferred."""
        first: list[Column] = []
        for name in self._present:
            try:
                with self._folder.open(name) as file:
                    columns = self._decoding.decoder.infer_file(file, f"{self._folder.uri}/{name}")
            except PermissionError:
                continue
            if columns and all(find_column(label, (each.name for each in columns)) for label in labels):
                return columns
            first = first or columns
        return first

    def _planned_keys(self) -> list[Key]:
        return [(split.number,) for split in self._splits]

    def _deal(self, table: Table) -> None:
        decoder = self._decoding.decoder
        if not self._splits:
            return
        if self._splits[0].local_path:
            tasks = local_tasks(self._spark, self._splits)
            action = partial(files.deal_files, files.open_tasks, decoder, table)
            self._spark.sparkContext.parallelize(tasks, len(tasks)).foreachPartition(action)
        else:
            for frame, opener in contents(self._spark, self._splits):
                for_each_partition(frame, partial(files.deal_files, opener, decoder, table))

    def _decoded(self, columns: Sequence[Column], table: Table | None) -> list[DataFrame]:
        schema = spark_schema(columns, place="long")
        return [
            frame.mapInArrow(partial(files.for_transform, opener, self._decoding.decoder, columns, table), schema)
            for frame, opener in contents(self._spark, self._splits)
        ]

    def require_complete(self, seals: Mapping[Key, Seal]) -> None:
        for split in () if self._decoding.transform else self._splits:
            if (split.number,) not in seals:
                raise ClusterError(f"Spark did not read {split.name}.")

    def describe(self) -> str:
        return f"{super().describe()}: {', '.join(self._present)}"

    def origin(self, place: Any, position: int | None, seals: Mapping[Key, Seal]) -> str:
        if not isinstance(place, int):
            return super().origin(place, position, seals)
        split = self._splits[place]
        if position is None:
            return split.name
        for earlier in (each.number for each in self._splits[:place] if each.name == split.name):
            seal = seals.get((earlier, DECODED)) or seals.get((earlier,))
            position += seal.consumed if seal else 0
        return f"{split.name}, {self._decoding.decoder.position_unit} {position + 1}"
