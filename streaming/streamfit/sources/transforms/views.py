"""The DataFrame that a transform is given, and the one that the model is fed from its result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from streamfit.ingest.decoding import raw_name
from streamfit.ingest.frames import quoted
from streamfit.ingest.kafka import MESSAGE_COLUMNS
from streamfit.protocol.splits import ORIGIN
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import parents_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructField

_UNTOUCHED = "streamfit.given"
"""A key of a column's metadata, which Spark keeps only while the column is passed on as it is."""


def input_view(raw: DataFrame, columns: Sequence[Column], extended: bool) -> DataFrame:
    """Names the decoded columns. The extended view adds nested records as structs, and Kafka's own columns.

    They are not always there, as they would change what `dropna()` or a loop over the columns does.
    """
    from pyspark.sql import functions

    fields = {
        column.name: functions.lit(None).cast("array<string>" if column.shape else "string")
        if column.dtype == "null"
        else raw[raw_name(index)]
        for index, column in enumerate(columns)
    }
    if not extended:
        return raw.select(*(values.alias(name) for name, values in fields.items()), ORIGIN)
    taken = {name.lower() for name in fields}
    nested = {name: values for name, values in _structs(fields).items() if name.lower() not in taken}
    taken |= {name.lower() for name in nested}
    of_message = {name: raw[name] for name in MESSAGE_COLUMNS if name in raw.columns and name not in taken}
    marked = {name for name in fields if "." in name} | of_message.keys()
    selected = (
        values.alias(name, metadata={_UNTOUCHED: name}) if name in marked else values.alias(name)
        for name, values in (fields | nested | of_message).items()
    )
    return raw.select(*selected, ORIGIN)


def output_view(result: DataFrame) -> DataFrame:
    """Leaves one column of each name where a field is both in its struct and under its dotted name.

    The dotted one counts if the transform has set it, and otherwise the struct's.
    """
    from pyspark.sql import functions

    fields = result.schema.fields
    parents = parents_of(field.name for field in fields)
    doubled = [field for field in fields if field.name in parents and field.dataType.typeName() == "struct"]
    if not doubled:
        return result
    leaves = {name: path for field in doubled for name, path in _leaves(field, ())}
    kept = {field.name: quoted(field.name) for field in fields if field not in doubled}
    changed = {field.name: quoted(field.name) for field in fields if field not in doubled and not _is_untouched(field)}
    return result.select(*(functions.col(path).alias(name) for name, path in (kept | leaves | changed).items()))


def without_message_columns(result: DataFrame) -> DataFrame:
    """Drops Kafka's own columns where they only passed through, so that they do not count as features."""
    return result.drop(*(each.name for each in result.schema if each.name in MESSAGE_COLUMNS and _is_untouched(each)))


def _is_untouched(field: StructField) -> bool:
    return field.metadata.get(_UNTOUCHED) == field.name


def _structs(fields: dict[str, Any]) -> dict[str, Any]:
    """A struct for each first step of the dotted names. It is null where none of its fields has a value."""
    from pyspark.sql import functions

    groups: dict[str, dict[str, Any]] = {}
    for name, values in fields.items():
        first, _, rest = name.partition(".")
        if first and rest:
            groups.setdefault(first, {})[rest] = values
    structs = {}
    for name, inner in groups.items():
        members = _structs(inner) | {key: values for key, values in inner.items() if "." not in key}
        if members:
            present = functions.coalesce(*(functions.when(each.isNotNull(), True) for each in inner.values()))
            structs[name] = functions.when(
                present, functions.struct(*(each.alias(key) for key, each in members.items()))
            )
    return structs


def _leaves(field: StructField, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each field in a struct: its dotted name, and its path for Spark."""
    path = (*above, field.name)
    if (inner := getattr(field.dataType, "fields", None)) is None:
        yield ".".join(path), ".".join(map(quoted, path))
    else:
        for each in inner:
            yield from _leaves(each, path)
