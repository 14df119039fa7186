"""The user's function from DataFrame to DataFrame, and what analysing it has shown."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from streamfit.protocol.errors import ConfigError
from streamfit.protocol.splits import ORIGIN
from streamfit.sources.frames import columns_for, select_columns
from streamfit.sources.transforms.failures import is_evaluation_error, one_line, unlogged_errors
from streamfit.sources.transforms.usage import Usage, usage_of
from streamfit.sources.transforms.views import input_view, output_view
from streamfit.sources.transforms.widening import Columns
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

log = logging.getLogger("streamfit")
_ANALYSES_KEPT = 64


@dataclass(frozen=True)
class Analysis:
    """How the transform is to be given some columns, and what it does with them."""

    columns: Columns
    """With the partition columns, if it needs the extended view."""
    extended: bool
    usage: Usage


@dataclass(frozen=True)
class Output:
    """What is taken from the transform's result."""

    wanted: Columns | None = None
    """The model's columns. None takes all, as when the model is yet to be fitted to them."""
    kept: tuple[str, ...] = ()
    """Further columns that are only copied."""
    extended: bool = False
    """Whether to offer the extended view even to a transform that can do without."""


class Transform:
    """Applies the function to decoded frames. It lasts for a run, and remembers its analyses."""

    def __init__(self, function: Callable[..., Any], deterministic: bool) -> None:
        self._function = function
        self._deterministic = deterministic
        self._analyses: dict[tuple[Columns, Columns, Output], Analysis] = {}

    def apply(self, raw: DataFrame, analysis: Analysis, output: Output) -> DataFrame:
        """Raises ConfigError if the function does. An error on a record comes only when the result is computed."""
        result = self._call(input_view(raw, analysis.columns, analysis.extended))
        result = output_view(result) if analysis.extended else result
        if output.wanted is None:
            return result
        return select_columns(result, [*output.wanted, *(Column(name, "string") for name in output.kept)])

    def analyse(
        self, decoded: Callable[[Columns], DataFrame], columns: Columns, partitions: Columns, output: Output
    ) -> Analysis:
        """Plans the query without running it. `decoded` gives the raw frame of some columns."""
        if (key := (columns, partitions, output)) not in self._analyses:
            if len(self._analyses) == _ANALYSES_KEPT:
                self._analyses.clear()
            with unlogged_errors():
                self._analyses[key] = self._analyse(decoded, columns, partitions, output)
        return self._analyses[key]

    def _analyse(
        self, decoded: Callable[[Columns], DataFrame], columns: Columns, partitions: Columns, output: Output
    ) -> Analysis:
        """The plain view is used unless the extended one lets the function run, or gives more wanted columns."""
        names = [column.name for column in columns]
        extended = (*columns, *(each for each in partitions if not find_column(each.name, names)))
        views = [Analysis(columns, False, {})] * (not output.extended) + [Analysis(extended, True, {})]
        tried: list[tuple[int, Analysis, DataFrame]] = []
        for view in views:
            try:
                result = self.apply(decoded(view.columns), view, output)
                _require_plan(result)
            except ConfigError:
                if view.extended and not tried:
                    raise
                continue
            tried.append((_lacking(result, output), view, result))
            if not tried[-1][0]:
                break
        _, view, result = min(tried, key=lambda each: each[0])
        return Analysis(view.columns, view.extended, usage_of(result, view.columns, output.wanted or ()))

    def _call(self, frame: DataFrame) -> DataFrame:
        try:
            result = self._function(frame)
        except Exception as error:
            given = ", ".join(f"{name} ({kind})" for name, kind in frame.drop(ORIGIN).dtypes[:40])
            where = traceback.extract_tb(error.__traceback__)[1:2]
            place = "".join(f" at {each.filename}, line {each.lineno}" for each in where)
            message = str(error).partition(";\n")[0]  # Spark appends the whole plan
            raise ConfigError(
                f"`transform` raised {type(error).__name__}{place}: {message}\nIt was given {given}. "
                "`types` sets a column's type, or adds a column that has not appeared yet."
            ) from None
        if not isinstance(result, type(frame)):
            raise ConfigError(f"`transform` must return a DataFrame, not {type(result).__name__}.")
        if ORIGIN not in result.columns:
            if self._deterministic:
                raise ConfigError(
                    f"With deterministic = true, `transform` must keep the column {ORIGIN}, which orders the rows."
                )
            warn_once(f"`transform` drops the column {ORIGIN}, so its rejected rows cannot be traced to their source.")
        return result


def _require_plan(result: DataFrame) -> None:
    """The optimizer works out constants, so comparing a number with the text "AB" fails before any record is read."""
    try:
        result._jdf.queryExecution().optimizedPlan()
    except Exception as error:
        if not is_evaluation_error(error):
            raise
        raise ConfigError(f"`transform` cannot be planned: {one_line(error)} `types` sets a column's type.") from None


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def _lacking(result: DataFrame, output: Output) -> int:
    names: Sequence[str] = [
        *(name for column in output.wanted or () for name in sources(column)),
        *output.kept,
    ]
    return sum(not columns_for(result, [Column(name, "string")]) for name in names)
