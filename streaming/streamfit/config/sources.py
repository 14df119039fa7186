"""The keys of `[source]`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from streamfit.config.quantities import Interval, parse_size
from streamfit.config.settings import Count, Location, join_dotted_keys
from streamfit.config.validation import nearest, validate
from streamfit.protocol.errors import ConfigError
from streamfit_connectors.kafka.settings import KafkaOptions
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions
from streamfit_connectors.records.names import parse_declaration

ColumnType = Literal["bool", "int64", "float32", "float64", "string", "binary", "date", "timestamp"]


class Source(FormatOptions):
    """The `[source]` keys that every kind of source has."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True)

    trigger: Interval = Field(default="1s")  # type: ignore[assignment]
    transform: str | Callable[..., Any] | None = None
    types: dict[str, ColumnType] = Field(default_factory=dict)

    @property
    def typed_columns(self) -> list[Column]:
        declared = ((*parse_declaration(name), dtype) for name, dtype in self.types.items())
        return [Column(name, dtype, (size,) if size else (), loose=True) for name, size, dtype in declared]

    _read_sizes = field_validator("max_record_bytes", "max_decompressed_bytes", mode="before")(parse_size)

    @field_validator("types", mode="before")
    @classmethod
    def _read_dotted_keys(cls, types: Any) -> Any:
        return join_dotted_keys(types)

    @field_validator("transform", mode="before")
    @classmethod
    def _check_transform(cls, transform: Any) -> Any:
        if not (transform is None or callable(transform) or (isinstance(transform, str) and transform)):
            raise ValueError('should name a function, such as "model.py:prepare"')
        return transform

    @field_validator("types")
    @classmethod
    def _check_names(cls, types: dict[str, ColumnType]) -> dict[str, ColumnType]:
        for name in types:
            parse_declaration(name)
        return types


class DirectorySource(Source):
    """A directory of files, read by Structured Streaming or as a DStream."""

    kind: Literal["files", "dstream"]
    path: Location
    max_files_per_batch: Count = 10

    @model_validator(mode="after")
    def _check_directory(self) -> Self:
        if self.kind == "dstream" and "max_files_per_batch" in self.model_fields_set:
            raise ValueError('a DStream cannot limit its batches: drop `max_files_per_batch`, or use "files"')
        if self.kind == "dstream" and self.trigger < 0.001:
            raise ValueError("a DStream needs a `trigger` longer than zero")
        return self


class KafkaSource(Source, KafkaOptions):
    """Kafka topics, read by Structured Streaming."""

    kind: Literal["kafka"]


_KINDS: dict[str, type[DirectorySource | KafkaSource]] = {
    "files": DirectorySource,
    "dstream": DirectorySource,
    "kafka": KafkaSource,
}


SOURCE_KEYS = tuple(DirectorySource.model_fields | KafkaSource.model_fields)


def parse_source(keys: Mapping[str, Any], homes: Mapping[str, str] | None = None) -> DirectorySource | KafkaSource:
    """`homes` says where the keys of other sections belong."""
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    kind = keys.setdefault(
        "kind", "kafka" if {"bootstrap_servers", "topics"} & keys.keys() and "path" not in keys else "files"
    )
    if not isinstance(kind, str) or kind not in _KINDS:
        hint = nearest(str(kind), _KINDS)
        raise ConfigError(f'source.kind: {kind!r} is not "files", "dstream" or "kafka".{hint}')
    others = {key: f'a source of kind "{name}"' for name in ("files", "kafka") for key in _KINDS[name].model_fields}
    return validate(_KINDS[kind], keys, _spell, {**(homes or {}), **others})


def parse_attached_source(keys: Mapping[str, Any]) -> Source:
    """Beside a stream, the keys need not say where it comes from."""
    if {"kind", "path", "bootstrap_servers"} & keys.keys():
        return parse_source(keys)
    return validate(Source, keys, _spell)


def _spell(place: tuple[str, ...]) -> str:
    return ".".join(("source", *place))
