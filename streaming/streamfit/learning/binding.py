"""Matches a model's inputs and outputs with the columns of a source."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import keras
import tensorflow as tf

from streamfit.config.settings import ModelSettings
from streamfit.features.choosing import label_columns
from streamfit.features.columns import raw_dtype
from streamfit.learning import keras_compat, masking
from streamfit.learning.inputs import BoundInputs, bind_inputs
from streamfit.learning.labels import Output, describe_outputs, label_column, match_labels
from streamfit.learning.models import create_variables
from streamfit.learning.objective import forward, has_own_loss, has_own_step
from streamfit.learning.packing import column_specs, model_data
from streamfit.learning.probing import Probe
from streamfit.learning.source_columns import SourceColumns
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.features import Features
from streamfit.protocol.schema import LabelLayout, Padding, Signature, TensorBinding
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import listing, sources

Value = TypeVar("Value")


def bind(
    model: keras.Model,
    build: Callable[[], keras.Model],
    fields: Sequence[Column],
    settings: ModelSettings,
    features: Features | None = None,
) -> tuple[keras.Model, Signature]:
    """Returns the model to train, which `build` may have made anew, and what it is fed."""
    if features:
        columns = label_columns(settings)
        classes = {columns[output]: each.classes for output, each in features.labels.items() if each.classes}
        settings = settings.model_copy(update={"classes": classes | settings.classes})
    source = SourceColumns(fields, settings, features)
    bound = bind_inputs(model, build, source)
    signature = _signature(bound, source, as_list=False)
    if _reads_own_labels(bound.model) and keras.tree.is_nested(signature.layout.names):
        # Its code may expect labels that are nested like the outputs, or a plain list of them.
        try:
            _trace_loss(bound.model, signature)
        except Exception as first_error:
            bound = bind_inputs(build(), build, source)
            try:
                signature = _signature(bound, source, as_list=True)
                _trace_loss(bound.model, signature)
            except Exception:
                raise first_error from None
    return bound.model, signature


def _reads_own_labels(model: keras.Model) -> bool:
    return has_own_step(model) or has_own_loss(model)


def _trace_loss(model: keras.Model, signature: Signature) -> None:
    """Raises whatever the model's own step or loss does about the form of its labels."""
    create_variables(model, signature)
    if not has_own_step(model):
        specs = column_specs(signature)
        trace = tf.function(lambda *each: forward(model, *model_data(model, signature, each), 1, None), autograph=False)
        trace.get_concrete_function(*specs)


def _signature(bound: BoundInputs, source: SourceColumns, as_list: bool) -> Signature:
    settings, model = source.settings, bound.model
    columns = _ColumnList(settings)
    inputs = {name: columns.use(column) for name, column in bound.columns.items()}
    outputs = describe_outputs(bound)
    matched = match_labels(outputs, bound, source)
    if matched is None:
        names = settings.labels or (tuple(bound.columns) if settings.label else ())
        wanted = {name: label_column(name, outputs[0], bound, source) for name in names}
    else:
        labelled = [output for output in outputs if output.index in matched]
        wanted = {each.name: label_column(matched[each.index], each, bound, source) for each in labelled}
    labels = {
        name: replace(columns.use(column), own_length=column.ragged and not column.same_length_as)
        for name, column in wanted.items()
    }
    if matched is None or as_list:
        listed = list(labels)
        if matched and isinstance(bound.outputs, Mapping):
            listed = _in_written_order(wanted, model, settings)
        layout = LabelLayout(listed if len(listed) > 1 else next(iter(listed), None))
    else:
        flat = [output.name if output.index in matched else None for output in outputs]
        ranks = () if _reads_own_labels(model) else tuple(map(_loss_rank, outputs))
        layout = LabelLayout(keras.tree.pack_sequence_as(bound.outputs, flat), ranks)
    weight = columns.use(Column(settings.weight, "float32")) if settings.weight else None
    columns.refuse_unused_settings()
    signature = Signature(
        tuple(columns.columns),
        inputs,
        bound.packing,
        labels,
        weight,
        outputs=tuple(output.name for output in outputs),
        widened=bound.widened,
        features={name: raw_dtype(source.declared[name]) for name in inputs if name in source.declared},
        layout=layout,
    )
    if not bound.lengths:
        return signature
    padding = _prepare_for_padding(bound, settings)
    return replace(signature, padding=padding, min_length=bound.lengths.shortest, followed=bound.lengths.followed)


def _in_written_order(labels: Mapping[str, Column], model: keras.Model, settings: ModelSettings) -> list[str]:
    """For a model whose own code takes the labels of a dictionary of outputs as a list."""
    places = {name: place for place, name in enumerate(settings.labels)}
    listed = sorted(labels, key=lambda name: places.get(sources(labels[name])[0], 0))
    if listed != list(labels) and (keras_compat.compiled_loss(model) or keras_compat.compiled_metrics(model)):
        raise ConfigError("Keras would match a list of labels with the outputs in another order than `label` has.")
    return listed


def _loss_rank(output: Output) -> int:
    return max(len(output.shape), 1) if all(loss.reduces_last_axis for loss in output.losses) else 1


def _prepare_for_padding(bound: BoundInputs, settings: ModelSettings) -> Padding:
    """Adapts the model's layers to padded lists, and finds out how it must be given them."""
    assert bound.lengths
    masking.carry_masks(bound.model)
    masking.average_empty_lists(bound.model)
    masking.mask_losses(bound.model)
    probe = Probe(bound.model, bound.packing, bound.columns)
    if probe.ignores_padding(bound.lengths, masked=True):
        return "masked"
    if probe.ignores_padding(bound.lengths, masked=False):
        return "ignored"
    return "fixed" if settings.max_length else "seen"


class _ColumnList:
    """The columns to read, each once however many tensors are made of it."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.columns: list[Column] = []

    def use(self, wanted: Column) -> TensorBinding:
        fill = _shared("fill", self._settings.fill, wanted)
        column = replace(
            wanted,
            dtype=wanted.dtype if wanted.dtype != "bfloat16" else "float32",
            classes=_shared("classes", self._settings.classes, wanted) or (),
            fill=wanted.fill if fill is None else fill,
            fill_non_finite=wanted.fill_non_finite or self._settings.fill_non_finite,
        )
        _refuse_misfit_fill(column)
        shape = (None, *wanted.shape[1:]) if wanted.ragged else wanted.shape
        for index, other in enumerate(self.columns):
            if sources(other) == sources(column):
                self.columns[index] = _merged(other, column)
                return TensorBinding(index, wanted.dtype, shape)
        self.columns.append(column)
        return TensorBinding(len(self.columns) - 1, wanted.dtype, shape)

    def refuse_unused_settings(self) -> None:
        read = [name for column in self.columns for name in sources(column)]
        for key, names in (("classes", self._settings.classes), ("fill", self._settings.fill)):
            if unused := [name for name in names if name not in read]:
                raise ConfigError(f"`{key}` names {listing(unused)}, but the model reads {listing(read)}.")


def _shared(key: str, table: Mapping[str, Value], column: Column) -> Value | None:
    values = {table.get(name) for name in sources(column)}
    if len(values) > 1:
        raise ConfigError(f"`{key}` must be the same for all columns that lie side by side: {listing(column.parts)}.")
    return values.pop()


def _refuse_misfit_fill(column: Column) -> None:
    if not isinstance(fill := column.fill, tuple):
        return
    if column.ragged:
        fits = len(fill) <= column.size and not len(fill) % column.step_size
    else:
        fits = bool(column.shape) and not column.parts and len(fill) == column.size
    if not fits:
        takes = f"up to {column.shape[0]} steps of {column.step_size}" if column.ragged else str(column.size)
        raise ConfigError(
            f"`fill` gives {listing(sources(column))} a list of {len(fill)} values, and the model takes {takes}. "
            "A single value fills every place, and only an Input of shape (None, ...) takes an empty list."
        )


def _merged(first: Column, second: Column) -> Column:
    """One column that meets the needs of two uses."""

    def form(column: Column) -> tuple[Any, ...]:
        return column.size, column.ragged and column.shape[0], column.dtype == "string"

    if form(first) != form(second):
        raise ConfigError(f"The model uses column {first.name!r} in two forms that do not agree.")
    bounds = first.bounds or second.bounds
    if first.bounds and second.bounds:
        bounds = max(first.bounds[0], second.bounds[0]), min(first.bounds[1], second.bounds[1])
    intervals = [each.interval for each in (first, second) if each.interval]
    tightest = max(intervals, key=lambda each: (each[1] is not None, each[0]), default=None)
    return replace(first, bounds=bounds, interval=tightest)
