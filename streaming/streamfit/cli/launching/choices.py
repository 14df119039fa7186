"""Chooses a first model's outputs and inputs from what a sample's columns hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from streamfit.cli.launching.sample import Profile, Sample
from streamfit.protocol.errors import InputError
from streamfit_connectors.records.contract import Column

_FEW_CLASSES = 50
_MOST_CLASSES = 1000
_ROWS_PER_CLASS = 10
"""More than a few texts are classes only if they repeat this often, or a column of ids would pass."""


@dataclass(frozen=True)
class Output:
    """A label, with the layer, loss and metric that will predict it."""

    column: Column
    """As the job will read it."""
    task: str
    layer: str
    loss: str
    metric: str
    """Python source, as `layer` is."""
    weight: float = 1
    """Brings the loss to about 1 at the start, so that among several outputs none drowns the others."""


@dataclass(frozen=True)
class Feature:
    """A column that the model will take as an input."""

    column: Column
    """As the job will read it."""
    table: Literal["numbers", "lists", "words"]
    entry: tuple[float, ...] | int
    """Its value in that table of model.py."""


def choose_output(label: Profile, sample: Sample) -> Output:
    column, seen = label.column, sorted(label.distinct)
    if column.shape or not (label.is_numeric or column.dtype == "string") or not label.present:
        raise InputError(f"The label {column.name!r} must hold one number, flag or class name for each record.")
    most = max(_FEW_CLASSES, min(_MOST_CLASSES, label.present // _ROWS_PER_CLASS))
    if column.dtype == "string" and not 2 <= len(seen) <= most:
        # A stray word does not turn a number that is to be predicted into thousands of classes.
        if any(each.name == column.name and each.dtype in ("int64", "float64") for each in sample.first_columns):
            return choose_output(sample.profiles([replace(column, dtype="float64")])[0], sample)
        count = "only one text" if len(seen) < 2 else f"over {most:,} different texts"
        raise InputError(f"The label {column.name!r} has {count}, and classes need 2 to {most:,}.")
    read = Column(column.name, "float32", classes=tuple(seen) if column.dtype == "string" else ())
    if len(read.classes) == 2 or set(seen) <= {0, 1}:
        auc = 'keras.metrics.AUC(name="auc")'
        return Output(read, "as yes or no", 'layers.Dense(1, "sigmoid")(hidden)', "binary_crossentropy", auc)
    if read.classes or (column.dtype == "int64" and seen == list(range(len(seen))) and len(seen) <= _FEW_CLASSES):
        layer = f'layers.Dense({len(seen)}, "softmax")(hidden)'
        read = replace(read, dtype="int32", bounds=(0, len(seen) - 1))
        return Output(read, f"as one of {len(seen)} classes", layer, "sparse_categorical_crossentropy", '"accuracy"')
    mean, deviation = label.numbers.scale()
    return Output(
        read,
        "as a number",
        f"layers.Rescaling({deviation}, {mean})(layers.Dense(1)(hidden))",
        "mse",
        '"mae"',
        float(f"{deviation**-2:.3g}"),
    )


def choose_feature(profile: Profile) -> Feature | None:
    """Chooses how a column is fed, or returns None if this model has no way to use it."""
    name = profile.column.name
    if not name or not profile.present:
        return None
    if profile.column.dtype == "string" and not profile.column.shape:
        buckets = max(1 << (8 * len(profile.distinct)).bit_length(), 64)
        return Feature(Column(name, "string", fill="" if profile.has_missing else None), "words", buckets)
    if not profile.is_numeric:
        return None
    read = Column(name, "float32", (max(profile.lengths, default=1),), fill_non_finite=profile.has_non_finite)
    needs_fill = profile.has_missing or profile.has_non_finite
    if len(profile.lengths) > 1:
        return Feature(replace(read, ragged=True, fill=0 if needs_fill else None), "lists", profile.sums.scale())
    mean, deviation = profile.numbers.scale()
    return Feature(replace(read, fill=mean if needs_fill else None), "numbers", (mean, deviation, read.size))


def misfits(sample: Sample, labels: Sequence[Column], features: Sequence[Column]) -> Iterator[tuple[str, str]]:
    """Finds, by bisection, the features that would cost records whose labels can be read, each with the reason."""
    best = sample.trial(labels)

    def search(suspects: Sequence[Column]) -> Iterator[tuple[str, str]]:
        if sample.trial([*labels, *suspects]).rows >= best.rows:
            return
        if middle := len(suspects) // 2:
            yield from search(suspects[:middle])
            yield from search(suspects[middle:])
        else:
            rejects = sample.trial(suspects).examples.values()
            own = [each for each in rejects if each not in best.examples.values()]
            yield suspects[0].name, sample.describe(own[0]) if own else "some of its values fit no one type"

    return search(features)
