"""What batches of files and of messages share: a decoder, and perhaps the user's transform after it."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from streamfit.checkpoints.manifest import Manifest, Position
from streamfit.driver.feeds.batch import Batch
from streamfit.driver.feeds.frames import frame_fields, stage_frame
from streamfit.errors import ConfigError
from streamfit.learning.signature import from_fields, to_fields
from streamfit.tasks.dealing import Key, Table
from streamfit.tasks.frames import ORIGIN
from streamfit_connectors.records.contract import Column, Format
from streamfit_connectors.records.names import find_column

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

log = logging.getLogger("streamfit")


@dataclass(frozen=True)
class Decoding:
    decoder: Format
    transform: Callable[..., Any] | None = None
    typed: Sequence[Column] = ()
    """Columns whose types the user has set. They beat what is inferred."""
    deterministic: bool = False

    def complete(self, inferred: Sequence[Column]) -> list[Column]:
        columns = {column.name: column for column in inferred}
        for column in self.typed:
            columns[find_column(column.name, columns) or column.name] = column
        return list(columns.values())

    def apply(self, frame: DataFrame) -> DataFrame:
        assert self.transform is not None
        try:
            result = self.transform(frame)
        except Exception as error:
            given = ", ".join(f"{name} ({kind})" for name, kind in frame.drop(ORIGIN).dtypes[:40])
            where = traceback.extract_tb(error.__traceback__)[1:2]
            place = "".join(f" at {each.filename}, line {each.lineno}" for each in where)
            message = str(error).partition(";\n")[0]  # Spark appends the whole plan
            raise ConfigError(
                f"`transform` raised {type(error).__name__}{place}: {message}\nIt was given {given}."
            ) from None
        if not isinstance(result, type(frame)):
            raise ConfigError(f"`transform` must return a DataFrame, not {type(result).__name__}.")
        if ORIGIN not in result.columns:
            if self.deterministic:
                raise ConfigError(
                    f"With deterministic = true, `transform` must keep the column {ORIGIN}, which orders the rows."
                )
            _warn_once(f"`transform` drops the column {ORIGIN}, so its rejected rows cannot be traced to their source.")
        return result


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


class DecodedBatch(Batch):
    """Without a transform, rows go from the decoder straight to the nodes and never enter the JVM."""

    def __init__(self, position: Position, decoding: Decoding, head: Manifest) -> None:
        super().__init__(position)
        self._decoding = decoding
        self.decoded_fields = head.decoded_fields

    def _infer(self, labels: Sequence[str]) -> list[Column]:
        raise NotImplementedError

    def _deal(self, table: Table) -> None:
        """Decodes `table`'s columns and deals the rows."""
        raise NotImplementedError

    def _decoded(self, columns: Sequence[Column], table: Table | None) -> list[DataFrame]:
        """The good rows with their origin. Rejects are accounted for at `table`, if there is one."""
        raise NotImplementedError

    def _planned_keys(self) -> list[Key]:
        raise NotImplementedError

    def fields(self, labels: Sequence[str]) -> list[Column]:
        if not self._decoding.transform:
            inferred = self._infer(labels)
            return inferred and self._decoding.complete(inferred)
        samples = (frame_fields(self._decoding.apply(each)) for each in self._transform_input(None))
        return next(filter(None, samples), [])

    def stage(self, table: Table) -> None:
        if self._decoding.transform and (frames := self._transform_input(table)):
            for job, frame in enumerate(frames):
                stage_frame(self._decoding.apply(frame), table, job)
        else:
            self._deal(table)

    def order(self) -> Iterator[Key]:
        return iter(() if self._decoding.transform else self._planned_keys())

    def _transform_input(self, table: Table | None) -> list[DataFrame]:
        """Types are inferred once and kept with the model, so that a transform sees the same ones for ever."""
        columns = from_fields(self.decoded_fields) if self.decoded_fields else self._infer(())
        if not columns:
            return []
        columns = self._decoding.complete(columns)
        self.decoded_fields = to_fields(columns)
        return self._decoded(columns, table)
