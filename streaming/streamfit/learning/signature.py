"""Which columns a model is fed, and in what form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from streamfit_connectors.records.contract import Column


@dataclass(frozen=True)
class Use:
    """One tensor that the model takes. Several may come from one column, as in an autoencoder."""

    column: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    columns: tuple[Column, ...]
    inputs: dict[str, Use]
    packing: Literal["declared", "tensor", "dict"]
    """How the inputs reach `call`: as the model's own `Input`s are nested, alone, or by name."""
    labels: dict[str, Use]
    weight: Use | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Signature:
        return cls(
            tuple(Column(**_tuples(column)) for column in data["columns"]),
            {name: Use(**_tuples(use)) for name, use in data["inputs"].items()},
            data["packing"],
            {name: Use(**_tuples(use)) for name, use in data["labels"].items()},
            data["weight"] and Use(**_tuples(data["weight"])),
        )


Fields = dict[str, str]
"""A source's columns in their order, each with its type: "int64", or "float32[784]" for a vector."""


def to_fields(columns: Sequence[Column]) -> Fields:
    return {each.name: each.dtype + (str(list(each.shape)) if each.shape else "") for each in columns}


def from_fields(fields: Fields) -> list[Column]:
    columns = []
    for name, spelled in fields.items():
        dtype, _, shape = spelled.rstrip("]").partition("[")
        columns.append(Column(name, dtype, tuple(map(int, shape.split(","))) if shape else (), loose=True))
    return columns


def _tuples(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
