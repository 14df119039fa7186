"""Which columns a model is fed, and in what form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import listing

Packing = Literal["declared", "tensor", "dict"]
"""How the inputs reach `call`: as the model's own `Input`s are nested, alone, or by name."""
Padding = Literal["masked", "ignored", "fixed", "seen"]
"""How a model gets its lists.

- masked: padded to the minibatch's longest, with a mask that makes the padding count for nothing.
- ignored: the same without a mask, as the model passes over padding by its own means.
- fixed: padded to `max_length` in training and in serving alike, as the model sees the padding.
- seen: the model sees the padding, and with no `max_length` that goes up to the minibatch's longest.
"""
FLOAT_ENDPOINT = "serve_floats"
"""The serving signature that takes floats for `Signature.widened`. A SavedModel has it only if there are any."""
DECODED_ENDPOINT = "serve_decoded"
"""The same for `Signature.features`. It takes every input in the model's own type."""
EXAMPLE_ENDPOINT = "serve_examples"


@dataclass(frozen=True)
class TensorBinding:
    """One tensor that the model takes. Several may come from one column, as in an autoencoder."""

    column: int
    dtype: str
    shape: tuple[int | None, ...]
    """Of one row. It begins with None if the column is ragged."""
    own_length: bool = False
    """A ragged label whose steps are not those of an input."""


@dataclass(frozen=True)
class LabelLayout:
    """How labels and sample weights are nested for Keras. Only the process that holds the model has it."""

    names: Any = None
    """Keys of `Signature.labels`, nested like the outputs, with None for an output that has no label."""
    loss_ranks: tuple[int, ...] = ()
    """For each output, the rank of its loss before that is reduced."""


@dataclass(frozen=True)
class LateLabels:
    """What a job's `[labels]` ask of its models."""

    is_weighted: bool = False
    """Whether a row has a weight for each output. It is 0 where the row is not there for that output."""
    corrected: tuple[str, ...] = ()
    """The labels that are learned after a `wait`."""


def weight_column(label: str) -> Column:
    """Rows that bring their labels with them, as a backfill's do, get the fill."""
    return Column(f"(weight of {label})", "float32", fill=1.0)


def late_share_column(label: str) -> Column:
    """The share of the positives that come after the `wait`."""
    return Column(f"(late share of {label})", "float32", fill=0.0)


@dataclass(frozen=True)
class Signature:
    """The columns that a model reads, and the tensors that are made of them."""

    columns: tuple[Column, ...]
    inputs: dict[str, TensorBinding]
    packing: Packing
    labels: dict[str, TensorBinding]
    """By the names of their outputs, or by their own where the model alone knows what they are for."""
    weight: TensorBinding | None
    outputs: tuple[str, ...] = ()
    """Their names, in Keras's flattened order."""
    padding: Padding | None = None
    min_length: int = 1
    """The fewest steps that the model can take. A shorter list is padded to it, and that padding is not masked."""
    followed: tuple[str | None, ...] = ()
    """For each output, the ragged input for each of whose steps it has a value."""
    widened: tuple[str, ...] = ()
    """The inputs that get floats, and that the default serving signature takes as int64, as the source had them."""
    features: dict[str, str | None] = field(default_factory=dict)
    """The inputs that are features, each with the source's type if the default serving signature must convert that."""
    layout: LabelLayout = field(default=LabelLayout(), compare=False)
    output_weights: dict[str, TensorBinding] = field(default_factory=dict)
    late_shares: dict[str, TensorBinding] = field(default_factory=dict)
    """Like `output_weights`, by output. The join makes these columns, and no exported model has them."""

    @property
    def source_columns(self) -> list[Column]:
        """Those that records supply."""
        made = {use.column for use in (*self.output_weights.values(), *self.late_shares.values())}
        return [column for index, column in enumerate(self.columns) if index not in made]

    @property
    def ragged(self) -> list[int]:
        """The indexes of the columns whose length varies."""
        return [index for index, column in enumerate(self.columns) if column.ragged]

    @property
    def warning(self) -> str | None:
        """What the user should know about how the model is fed."""
        if self.padding != "seen":
            return None
        names = [column.name for use in self.inputs.values() if (column := self.columns[use.column]).ragged]
        return (
            f"The model does not mask the padding of {listing(names)}. If those lists differ in length, what it learns "
            "from a row depends on the longest list in its minibatch, and predictions, which are not padded, will not "
            "match. Set `max_length` to pad every list to that length, or use layers that take a mask."
        )

    def to_json(self) -> dict[str, Any]:
        record = asdict(replace(self, layout=LabelLayout()))
        del record["layout"], record["output_weights"], record["late_shares"]
        return record

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Signature:
        optional = ("outputs", "padding", "min_length", "followed", "widened", "features")
        return cls(
            tuple(Column(**_tuples(column)) for column in data["columns"]),
            {name: TensorBinding(**_tuples(use)) for name, use in data["inputs"].items()},
            data["packing"],
            {name: TensorBinding(**_tuples(use)) for name, use in data["labels"].items()},
            data["weight"] and TensorBinding(**_tuples(data["weight"])),
            **_tuples({key: data[key] for key in optional if key in data}),
        )


@dataclass(frozen=True)
class Serving:
    """From the names in a SavedModel's serving signature to those in its `Signature`."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    examples: dict[str, str]
    """The list in which a `tf.train.Example` must hold each field."""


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
