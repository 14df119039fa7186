"""Writes a first job file and model from a sample of the data."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamfit.errors import ConfigError, InputError
from streamfit_connectors.records.contract import Column, Reject
from streamfit_connectors.records.files import data_format
from streamfit_connectors.records.formats import FormatOptions, make_format
from streamfit_connectors.records.names import find_column, listing

_SAMPLE_ROWS = 20_000
_MOST_CLASSES = 50
_MODEL = '''\
"""A first model for {sample}. Its scales were measured on that file. Edit it before the job has trained."""

# Each column's mean, standard deviation and number of values.
NUMBERS = {numbers}
# Each column's number of hash buckets.
WORDS = {words}


def build():
    import keras
    from keras import layers

    inputs, features = {{}}, []
    for name, (mean, deviation, size) in NUMBERS.items():
        inputs[name] = keras.Input((size,))
        features.append(layers.Rescaling(1 / deviation, -mean / deviation)(inputs[name]))
    for name, buckets in WORDS.items():
        inputs[name] = keras.Input((), dtype="string")
        features.append(layers.Embedding(buckets, 8)(layers.Hashing(buckets)(inputs[name])))
    hidden = layers.Dense(64, "relu")(keras.ops.concatenate(features, axis=1))

    model = keras.Model(inputs, {output})
    model.compile(keras.optimizers.Adam(0.003), {loss})
    return model
'''
_JOB = """\
# `streamfit check job.toml` tries this job, and `streamfit train job.toml` runs it.

[model]
builder = "model.py:build"
{model}

[source]
path = "drops"  # write each file under another name (such as x.tmp), then rename it
format = "{format}"

[checkpoint]
path = "checkpoint"  # or "hdfs:///models/name"
"""


@dataclass
class _Features:
    numbers: dict[str, tuple[float, float, int]] = field(default_factory=dict)
    words: dict[str, int] = field(default_factory=dict)
    fill: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


def write_job(sample: Path, label: str, folder: Path) -> list[str]:
    """Returns remarks for the user."""
    if taken := [name for name in ("job.toml", "model.py", "drops") if (folder / name).exists()]:
        raise ConfigError(f"{folder / taken[0]} exists. Name another directory with --into.")
    form, columns, rows, rejects = _read(sample)
    names = [column.name for column in columns]
    if (found := find_column(label, names)) is None:
        raise InputError(f"{sample} has no column {label!r}. Found: {listing(names)}. A CSV sample needs a header.")
    task, output, loss, classes = _task(columns[names.index(found)], rows[found])
    features = _features([column for column in columns if column.name != found], rows)
    keys: dict[str, Any] = {"label": found, "classes": classes, "fill": features.fill}
    model = {"numbers": _python(features.numbers), "words": _python(features.words), "output": output, "loss": loss}
    try:
        (folder / "drops").mkdir(parents=True)
        shutil.copyfile(sample, folder / "drops" / (sample.name.lstrip("._") or "sample"))
        (folder / "model.py").write_text(_MODEL.format(sample="the sample in drops/", **model), "utf-8")
        lines = "\n".join(f"{key} = {_toml(value)}" for key, value in keys.items() if value)
        (folder / "job.toml").write_text(_JOB.format(model=lines, format=form), "utf-8")
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error.strerror}.") from None
    remarks = [f"The model predicts {found!r} {task}, from {listing([*features.numbers, *features.words])}."]
    if rejects:
        remarks.append(f"Records that could not be read: {sum(each.count for each in rejects):,}. {rejects[0].reason}.")
    return remarks + ([f"It leaves out {listing(features.left_out)}."] if features.left_out else [])


def _read(sample: Path) -> tuple[str, list[Column], pa.Table, list[Reject]]:
    try:
        with sample.open("rb") as file:
            suffixes = {
                ".json": "json",
                ".jsonl": "json",
                ".ndjson": "json",
                ".tfrecord": "tfrecord",
                ".tfrecords": "tfrecord",
            }
            by_name = next((suffixes[each] for each in map(str.lower, sample.suffixes) if each in suffixes), None)
            head = file.read(64)
            form = (
                data_format(head)
                or by_name
                or ("json" if head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{") else "csv")
            )
            decoder = make_format(FormatOptions.model_validate({"format": form}))
            columns = decoder.infer_file(file, sample.name)
            batches, rejects = [], list[Reject]()
            for run in decoder.read_file(
                file, sample.name, columns or [Column("?", "string")], (0, sample.stat().st_size)
            ):
                batches.append(run.rows)
                rejects += run.rejects
                if sum(map(len, batches)) >= _SAMPLE_ROWS:
                    break
    except OSError as error:
        raise ConfigError(f"{sample} cannot be read: {error.strerror}.") from None
    if not columns or not sum(map(len, batches)):
        raise InputError(
            f"No record of {sample} can be read as {form}" + "".join(f": {each.reason}" for each in rejects[:1]) + "."
        )
    return form, columns, pa.Table.from_batches(batches), rejects


def _task(label: Column, values: pa.ChunkedArray) -> tuple[str, str, str, list[str]]:
    """In words, the output layer, the loss with its metrics, and any class names."""
    if label.shape or label.dtype in ("binary", "date", "timestamp") or values.null_count == len(values):
        raise InputError(f"The label {label.name!r} must hold one number, flag or class name for each record.")
    seen = sorted(values.drop_null().unique().to_pylist())
    if label.dtype == "string" and not 2 <= len(seen) <= _MOST_CLASSES:
        raise InputError(
            f"The label {label.name!r} has {len(seen)} different texts, and classes need 2 to {_MOST_CLASSES}."
        )
    classes = seen if label.dtype == "string" else []
    if len(classes) == 2 or set(seen) <= {0, 1}:
        metrics = '"binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")]'
        return "as yes or no", 'layers.Dense(1, "sigmoid")(hidden)', metrics, classes
    if classes or (label.dtype == "int64" and seen == list(range(len(seen))) and len(seen) <= _MOST_CLASSES):
        metrics = '"sparse_categorical_crossentropy", metrics=["accuracy"]'
        return f"as one of {len(seen)} classes", f'layers.Dense({len(seen)}, "softmax")(hidden)', metrics, classes
    mean, deviation = _scale(values)
    return (
        "as a number",
        f"layers.Rescaling({deviation}, {mean})(layers.Dense(1)(hidden))",
        '"mse", metrics=["mae"]',
        [],
    )


def _features(columns: Sequence[Column], rows: pa.Table) -> _Features:
    features = _Features()
    for column in columns:
        values = rows[column.name]
        if (
            values.null_count == len(values)
            or column.dtype in ("binary", "date", "timestamp")
            or (column.shape and column.dtype == "string")
        ):
            features.left_out.append(column.name)
        elif column.dtype == "string":
            features.words[column.name] = max(1 << (8 * len(values.unique())).bit_length(), 64)
            features.fill |= {column.name: ""} if values.null_count else {}
        else:
            mean, deviation = _scale(values.combine_chunks().flatten() if column.shape else values)
            features.numbers[column.name] = (mean, deviation, column.size)
            features.fill |= {column.name: mean} if values.null_count else {}
    if not features.numbers and not features.words:
        raise InputError("Beside its label, the sample has no column of numbers or of text.")
    return features


def _scale(values: Any) -> tuple[float, float]:
    numbers = values.drop_null().to_numpy(zero_copy_only=False).astype("float64")
    numbers = numbers[np.abs(numbers) < 1e38] if (np.abs(numbers) < 1e38).any() else np.zeros(1)
    return float(f"{numbers.mean():.6g}"), float(f"{numbers.std():.3g}") or 1.0


def _python(table: dict[str, Any]) -> str:
    return "{\n" + "".join(f"    {name!r}: {value!r},\n" for name, value in table.items()) + "}" if table else "{}"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
