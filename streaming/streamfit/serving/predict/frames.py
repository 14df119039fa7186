"""`streamfit.predict`."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from streamfit.ingest.frames import quoted
from streamfit.protocol.errors import CheckpointError, ConfigError, InputError
from streamfit.serving.predict.bundle import ModelPath
from streamfit.serving.predict.scorer import BATCH_SIZE, Scorer
from streamfit.serving.predict.supply import ModelServer, Supply
from streamfit.sources.frames import arrow_ready, columns_for, map_in_arrow
from streamfit_connectors.records.names import listing, sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

log = logging.getLogger("streamfit")


def predict(
    df: DataFrame,
    model_path: str | os.PathLike[str],
    *,
    keep: Sequence[str] | None = None,
    output: str = "prediction",
    batch_size: int = BATCH_SIZE,
) -> DataFrame:
    """Adds the columns `prediction`, `model_version` and `prediction_error` to a static or streaming DataFrame.

    `model_path` is a published directory, whose highest version is used, or one SavedModel. A stream takes up each new
    version within about a second. A row that the model cannot be fed gets a null and the reason. `keep` names the
    columns to carry over, by default all; leaving out wide ones is faster. `output` renames `prediction`.
    """
    kept = kept_columns(df, keep, output)
    if type(batch_size) is not int or batch_size < 1:
        raise ConfigError("`batch_size` must be a whole number above zero.")
    context = df.sparkSession.sparkContext
    try:
        path = ModelPath(os.fspath(model_path), context)
        supply: Supply = ModelServer(path, context).supply if df.isStreaming else context.broadcast(path.latest())
    except OSError as error:
        raise CheckpointError(f"The model cannot be read: {error}") from None
    return with_predictions(df, Scorer.open(context, supply, str(model_path), batch_size), kept, output)


def kept_columns(df: DataFrame, keep: Sequence[str] | None, output: str = "prediction") -> list[str]:
    """The columns to carry over. Raises ConfigError if one is absent, or has the name of a column to be added."""
    kept = list(df.columns if keep is None else [keep] if isinstance(keep, str) else keep)
    if unknown := [name for name in kept if name not in df.columns]:
        raise ConfigError(f"`keep` names {listing(unknown)}, and the DataFrame has {listing(df.columns)}.")
    if taken := [name for name in kept if name.lower() in map(str.lower, _added_columns(output))]:
        raise ConfigError(f"The DataFrame already has {listing(taken)}. Rename that, or leave it out of `keep`.")
    return kept


def with_predictions(df: DataFrame, scorer: Scorer, kept: list[str], output: str = "prediction") -> DataFrame:
    """The `kept` columns, and the three that scoring adds."""
    from pyspark.sql import types
    from pyspark.sql.pandas.types import from_arrow_type

    columns, added = scorer.columns, _added_columns(output)
    needed = (replace(column, name=name, parts=()) for column in columns for name in sources(column))
    absent = [each for each in needed if not columns_for(df, [each])]
    if lacking := [each.name for each in absent if each.fill is None]:
        raise InputError(f"The model reads {listing(lacking)}, and the DataFrame has {listing(df.columns)}.")
    if absent:
        log.warning(
            "The input has no column %s, so every row is scored without.", listing([each.name for each in absent])
        )

    frame = arrow_ready(df.select(*map(quoted, dict.fromkeys([*kept, *columns_for(df, columns)]))))
    kinds = (from_arrow_type(scorer.kind), types.LongType(), types.StringType())
    schema = types.StructType([*(frame.schema[name] for name in kept), *map(types.StructField, added, kinds)])
    return map_in_arrow(frame, partial(scorer.score, kept=kept, added=added), schema)


def _added_columns(output: str) -> list[str]:
    return [output, "model_version", f"{output}_error"]
