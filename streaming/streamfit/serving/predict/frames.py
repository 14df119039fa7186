"""`streamfit.predict`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from streamfit.ingest.frames import quoted
from streamfit.protocol.errors import CheckpointError, ConfigError, InputError
from streamfit.serving.predict.bundle import ModelPath
from streamfit.serving.predict.scorer import Scorer
from streamfit.serving.predict.supply import Fixed, ModelServer
from streamfit.sources.frames import arrow_ready, columns_for, map_in_arrow
from streamfit_connectors.records.names import listing, sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def predict(
    df: DataFrame,
    model_path: str | os.PathLike[str],
    *,
    keep: Sequence[str] | None = None,
    output: str = "prediction",
    batch_size: int = 1024,
) -> DataFrame:
    """Adds the columns `prediction`, `model_version` and `prediction_error` to a static or streaming DataFrame.

    `model_path` is a published directory, whose highest version is used, or one SavedModel. A stream takes up each new
    version within about a second. A row that the model cannot be fed gets a null and the reason. `keep` names the
    columns to carry over, by default all; leaving out wide ones is faster. `output` renames `prediction`.
    """
    from pyspark.sql import types
    from pyspark.sql.pandas.types import from_arrow_type

    kept = list(df.columns if keep is None else [keep] if isinstance(keep, str) else keep)
    added = [output, "model_version", f"{output}_error"]
    if unknown := [name for name in kept if name not in df.columns]:
        raise ConfigError(f"`keep` names {listing(unknown)}, and the DataFrame has {listing(df.columns)}.")
    if taken := [name for name in kept if name.lower() in map(str.lower, added)]:
        raise ConfigError(f"The DataFrame already has {listing(taken)}. Rename that, or leave it out of `keep`.")
    if type(batch_size) is not int or batch_size < 1:
        raise ConfigError("`batch_size` must be a whole number above zero.")

    context = df.sparkSession.sparkContext
    try:
        path = ModelPath(os.fspath(model_path), context)
        supply = ModelServer(path, context).supply if df.isStreaming else Fixed(context.broadcast(path.latest()))
    except OSError as error:
        raise CheckpointError(f"The model cannot be read: {error}") from None
    scorer = Scorer(supply, batch_size)
    # The driver loads no TensorFlow, so an executor is asked.
    (answer,) = context.parallelize([0], 1).map(scorer.describe).collect()
    if isinstance(answer, str):
        raise ConfigError(f"{model_path}: {answer}")
    columns, kind = answer
    needed = (replace(column, name=name, parts=()) for column in columns for name in sources(column))
    if lacking := [each.name for each in needed if each.fill is None and not columns_for(df, [each])]:
        raise InputError(f"The model reads {listing(lacking)}, and the DataFrame has {listing(df.columns)}.")

    frame = arrow_ready(df.select(*map(quoted, dict.fromkeys([*kept, *columns_for(df, columns)]))))
    kinds = (from_arrow_type(kind), types.LongType(), types.StringType())
    schema = types.StructType([*(frame.schema[name] for name in kept), *map(types.StructField, added, kinds)])
    return map_in_arrow(frame, partial(scorer.score, kept=kept, added=added, kind=kind), schema)
