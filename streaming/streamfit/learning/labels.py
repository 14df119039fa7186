"""Matches a model's outputs with the columns that hold their labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from streamfit.config.settings import ALL_INPUTS
from streamfit.learning.inputs import BoundInputs
from streamfit.learning.losses import OutputLoss, output_losses
from streamfit.learning.source_columns import SourceColumns
from streamfit.protocol.errors import ConfigError
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import fold, listing

Label = str | tuple[str, ...]
"""A column, or several that lie side by side."""


@dataclass(frozen=True)
class Output:
    """One of the tensors that a model returns."""

    index: int
    """Its place in Keras's flattened order, in which a dictionary's keys are sorted."""
    written: int
    """Its place as the user wrote it."""
    name: str
    """Unique among the model's outputs."""
    aliases: tuple[str | None, ...]
    """The names that a label may know it by, the strongest first: its path, its key and its layer's name."""
    shape: tuple[int | None, ...]
    losses: Sequence[OutputLoss]
    follows: Column | None
    """The ragged input for each of whose steps it has a value."""


def describe_outputs(bound: BoundInputs) -> list[Output]:
    leaves = keras.tree.flatten_with_path(bound.outputs)
    written = list(_written_paths(bound.outputs))
    layer_names = getattr(bound.model, "output_names", None) or [None] * len(leaves)
    followed = bound.lengths.followed if bound.lengths else [None] * len(leaves)
    outputs = []
    for index, losses in enumerate(output_losses(bound.model, bound.outputs)):
        (path, tensor), layer = leaves[index], layer_names[index]
        keys = [step for step in path if isinstance(step, str)]
        dotted = ".".join(map(str, path)) if keys else None
        name = dotted or (layer if layer and layer_names.count(layer) == 1 else f"output_{index}")
        place = written.index(tuple(path)) if tuple(path) in written else index
        aliases = (dotted, keys[-1] if keys else None, layer)
        follows = bound.columns[input_name] if (input_name := followed[index]) else None
        outputs.append(Output(index, place, name, aliases, tuple(tensor.shape[1:]), losses, follows))
    return outputs


def _written_paths(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _written_paths(inner, (*path, key))
    else:
        yield path


def match_labels(outputs: list[Output], bound: BoundInputs, source: SourceColumns) -> dict[int, Label] | None:
    """Each labelled output's label, by the output's index.

    None if the model has no compiled loss and the labels do not name its outputs, so that only its own code can
    know what they are for.
    """
    wanted = source.settings.label
    scored = [output for output in outputs if output.losses]
    if isinstance(wanted, Mapping):
        matched = _match_table(wanted, outputs)
    else:
        labels = list(bound.columns if wanted == ALL_INPUTS else source.settings.labels)
        if scored and not labels:
            raise ConfigError(
                f"The model is compiled with a loss for {_names(scored)}, and `label` names no column. For an "
                f'autoencoder, set label = "{ALL_INPUTS}". A model that adds its own loss is compiled without one.'
            )
        by_name = _match_names(labels, outputs)
        if len(scored) == 1 and (len(labels) == 1 or len(by_name) < len(labels)):
            return {scored[0].index: labels[0] if len(labels) == 1 else tuple(labels)}
        matched = {index: labels[place] for index, place in by_name.items()}
        rest = [label for place, label in enumerate(labels) if place not in by_name.values()]
        if not scored:
            return None if rest or not labels else matched
        matched |= _match_in_order(rest, [each for each in scored if each.index not in matched], scored)
    if lacking := [output for output in scored if output.index not in matched]:
        raise ConfigError(f"The model has a loss for {_names(lacking)}, and `label` gives it no column.")
    return matched


def _match_table(table: Mapping[str, Label], outputs: list[Output]) -> dict[int, Label]:
    keys = list(table)
    matched = _match_names(keys, [replace(each, aliases=(each.name, *each.aliases)) for each in outputs])
    if unknown := [key for place, key in enumerate(keys) if place not in matched.values()]:
        raise ConfigError(f"`label` has the key {listing(unknown)}, and the model has {_names(outputs)}.")
    return {index: table[keys[place]] for index, place in matched.items()}


def _match_names(names: Sequence[str], outputs: list[Output]) -> dict[int, int]:
    """For each output that a name singles out, that name's place. An exact spelling beats another."""
    matched: dict[int, int] = {}
    for strength in range(len(outputs[0].aliases)):
        for spell in (str, fold):
            free = {place: spell(name) for place, name in enumerate(names) if place not in matched.values()}
            aliases = {
                output.index: spell(alias)
                for output in outputs
                if output.index not in matched and (alias := output.aliases[strength])
            }
            for place, name in free.items():
                fitting = [index for index, alias in aliases.items() if alias == name]
                if len(fitting) == 1 and (spell is str or list(free.values()).count(name) == 1):
                    matched.setdefault(fitting[0], place)
    return matched


def _match_in_order(labels: list[str], outputs: list[Output], scored: list[Output]) -> dict[int, Label]:
    """In Keras's order, if the user wrote the outputs so or their names bear it out. Else either could be meant."""
    example = ", ".join(f'"{each.name}" = "..."' for each in sorted(scored, key=lambda each: each.written))
    remedy = f"Say which column each output learns: label = {{ {example} }}."
    if len(labels) != len(outputs):
        raise ConfigError(f"The model has a loss for {len(scored)} outputs, so `label` must name that many. {remedy}")
    pairs = list(zip(outputs, labels, strict=True))
    is_in_doubt = len(set(labels)) > 1 and outputs != sorted(outputs, key=lambda each: each.written)
    if is_in_doubt and not _names_agree(labels, outputs):
        in_order = ", ".join(f"{label!r} to {output.name!r}" for output, label in pairs)
        raise ConfigError(
            f"The labels {listing(labels)} are not named like the model's {_names(outputs)}. {remedy} "
            f"If the job has trained with this list, Keras gave {in_order}."
        )
    return {output.index: label for output, label in pairs}


def _names_agree(labels: list[str], outputs: list[Output]) -> bool:
    """Whether each label, but for one at most, has most words in common with the output in its own place."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", fold(name)))

    shared = [[len(words(label) & words(output.name)) for output in outputs] for label in labels]
    undecided = 0
    for place, counts in enumerate(shared):
        if counts[place] < max(counts):
            return False
        undecided += counts.count(counts[place]) > 1
    return undecided < 2


def _names(outputs: Sequence[Output]) -> str:
    return f"output{'s' if len(outputs) > 1 else ''} {listing([output.name for output in outputs])}"


def label_column(label: Label, output: Output, bound: BoundInputs, source: SourceColumns) -> Column:
    """The column to read for an output, in the shape and the range that its losses take."""
    names = (label,) if isinstance(label, str) else label
    if source.settings.label == ALL_INPUTS:
        given = [bound.columns[name] for name in names]
        origin = given[0] if len(given) == 1 else _side_by_side([each.name for each in given], output, source)
    elif len(names) > 1:
        origin = _side_by_side(names, output, source)
    else:
        origin = source.get(names[0]) or Column(names[0], "binary")  # as bytes, it may have any shape
        origin = replace(origin, name=names[0])
    column = _shaped(origin, output, source)
    if origin.parts and column.size != len(origin.parts):
        raise _too_many(origin.parts, output)
    intervals = [loss.interval for loss in output.losses if loss.interval]
    if intervals and not column.bounds:
        highs = [high for _, high in intervals if high is not None]
        column = replace(column, interval=(max(low for low, _ in intervals), min(highs, default=None)))
    return replace(column, parts=origin.parts)


def _side_by_side(names: Sequence[str], output: Output, source: SourceColumns) -> Column:
    if None in output.shape or any(field.shape for field in map(source.get, names) if field):
        raise _too_many(names, output)
    column = Column(f"label of {output.name}", "float32", (len(names),), parts=tuple(names))
    sizes = {math.prod(size or 0 for size in shape) for shape in (output.shape, output.shape[:-1])}
    if column.size not in sizes:
        raise _too_many(names, output)
    return column


def _too_many(names: Sequence[str], output: Output) -> ConfigError:
    return ConfigError(
        f"Output {output.name!r} has the shape {output.shape}, which the labels {listing(names)} do not fill side by "
        "side. Give it one column, or one column of numbers for each of its values."
    )


def _shaped(field: Column, output: Output, source: SourceColumns) -> Column:
    name, shape = field.name, output.shape
    is_scalar = not field.shape and field.dtype != "binary"
    column = Column(name, "float32")
    if any(loss.is_ctc for loss in output.losses):
        return source.ragged(column, ())
    if shape and shape[-1] and _holds_class_numbers(field, output):
        ignored = [loss.ignore_class or 0 for loss in output.losses]
        column = Column(name, "int32", bounds=(min(*ignored, 0), max(*ignored, shape[-1] - 1)))
        shape = shape[:-1]
    elif is_scalar and not output.follows and any(loss.is_one_hot for loss in output.losses):
        raise ConfigError(f"Label {name!r} holds one class a row, so use sparse_categorical_crossentropy.")
    known = tuple(size for size in shape if size)
    if output.follows and len(known) == len(shape) - 1 and _is_per_step(field, output):
        follows = output.follows
        return replace(source.ragged(column, known), shape=(follows.shape[0], *known), same_length_as=follows.name)
    if known == shape and (column.bounds or field.dtype == "binary" or field.size == math.prod(known)):
        return replace(column, shape=known)
    return replace(column, shape=field.shape)


def _holds_class_numbers(field: Column, output: Output) -> bool:
    if any(loss.adapts for loss in output.losses) and (classes := output.shape[-1] or 0) > 1:
        steps = [size for size in output.shape[:-1] if size]
        return field.dtype != "binary" and bool(field.size % (math.prod(steps) * classes))
    return any(loss.is_sparse for loss in output.losses)


def _is_per_step(field: Column, output: Output) -> bool:
    """A loss of the user's may compare all the steps with one value."""
    return bool(field.shape) or any(loss.is_keras_own for loss in output.losses)
