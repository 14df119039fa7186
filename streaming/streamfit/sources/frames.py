"""Sends the rows of a DataFrame to the nodes."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamfit.ingest.frames import quoted, send_frame
from streamfit.ingest.routing import BatchRouting, Key
from streamfit.protocol.ranges import Position
from streamfit.protocol.schema import from_fields, to_fields
from streamfit.protocol.splits import ORIGIN
from streamfit.sources.batch import Batch
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.infer import infer_batch
from streamfit_connectors.records.names import fold, sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def map_in_arrow(
    frame: DataFrame, function: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]], schema: Any
) -> DataFrame:
    """`DataFrame.mapInArrow` for columns of any name. PySpark's own takes a dot or a backtick in one for syntax."""
    names = frame.columns
    if not any("." in name or "`" in name for name in names):
        return frame.mapInArrow(function, schema)
    numbered = frame.toDF(*map(str, range(len(names))))
    return numbered.mapInArrow(lambda batches: function(batch.rename_columns(names) for batch in batches), schema)


def for_each_partition(frame: DataFrame, action: Callable[[Iterator[pa.RecordBatch]], None]) -> None:
    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        action(batches)
        yield from ()

    map_in_arrow(frame, run, "nothing boolean").write.format("noop").mode("append").save()


def sample_fields(frame: DataFrame, infer: Callable[[Iterator[pa.RecordBatch]], list[Column]]) -> list[Column]:
    """The columns of the first partition that has any."""

    def sample(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        found = infer(batches)
        deque(batches, maxlen=0)  # a stateful query must be read to its end
        if found:
            yield pa.record_batch([pa.array([json.dumps(to_fields(found))])], ["fields"])

    samples = map_in_arrow(frame, sample, "fields string").collect()
    return from_fields(json.loads(samples[0][0])) if samples else []


def frame_fields(frame: DataFrame) -> list[Column]:
    """A vector's length is in no schema, so this reads rows."""
    return sample_fields(
        arrow_ready(frame.drop(ORIGIN)),
        lambda batches: next((infer_batch(batch) for batch in batches if batch.num_rows), []),
    )


def columns_for(frame: DataFrame, columns: Sequence[Column]) -> list[str]:
    wanted = {fold(name) for column in columns for name in sources(column)}
    wanted |= {name.partition(".")[0] for name in wanted}
    return [name for name in frame.columns if fold(name) in wanted]


def select_columns(frame: DataFrame, columns: Sequence[Column]) -> DataFrame:
    """Leaves out what the model does not read, so that it is never computed. With no match, all stay to be named."""
    found = [name for name in columns_for(frame, columns) if name != ORIGIN]
    return frame.select(*map(quoted, found + [ORIGIN] * (ORIGIN in frame.columns))) if found else frame


def send_rows(frame: DataFrame, routing: BatchRouting, job: int = 0) -> None:
    chosen = arrow_ready(select_columns(frame, routing.columns))
    for_each_partition(chosen, lambda batches: send_frame(batches, routing, job))


def arrow_ready(frame: DataFrame) -> DataFrame:
    """Spark 3.5 cannot send Spark ML's vectors through Arrow."""
    vectors = [field.name for field in frame.schema if type(field.dataType).__name__ == "VectorUDT"]
    if not vectors:
        return frame
    from pyspark.ml.functions import vector_to_array

    return frame.withColumns({name: vector_to_array(frame[quoted(name)]) for name in vectors})


class FrameBatch(Batch):
    """A batch whose rows Spark holds as typed columns."""

    def __init__(self, position: Position, frame: DataFrame, name_origin: Callable[..., str] | None = None) -> None:
        super().__init__(position)
        self._frame = frame
        self._name_origin = name_origin

    def fields(self, labels: Sequence[str], timeout: float, extended: bool = False) -> list[Column]:
        return frame_fields(self._frame)

    def send(self, routing: BatchRouting) -> None:
        send_rows(self._frame, routing)

    def order(self) -> Iterator[Key]:
        return iter(()) if ORIGIN in self._frame.columns else super().order()

    def origin(self, place: Any, position: int | None, splits: Any) -> str:
        if self._name_origin and isinstance(place, str):
            return self._name_origin(place, position)
        return super().origin(place, position, splits)
