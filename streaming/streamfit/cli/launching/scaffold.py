"""Writes a first job file and model from a sample of the data."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from streamfit.cli.launching.choices import Feature, Output, choose_feature, choose_output, misfits
from streamfit.cli.launching.sample import NEEDS_HEADER, Profile, Sample, Trial
from streamfit.config.settings import DEFAULT_MAX_LENGTH
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.sources.files.directory import is_finished
from streamfit_connectors.records.names import find_column, listing

_MODEL = '''\
"""A first model for the sample in drops/. Its scales were measured on that file. Edit it before the job has trained."""

# Each column's mean, standard deviation and number of values.
NUMBERS = {numbers}
# For lists of varying length, the mean and standard deviation of their sums.
LISTS = {lists}
# Each column's number of hash buckets.
WORDS = {words}


def build():
    import keras
    from keras import layers

    inputs, features = {{}}, []
    for name, (mean, deviation, size) in NUMBERS.items():
        inputs[name] = keras.Input((size,))
        features.append(layers.Rescaling(1 / deviation, -mean / deviation)(inputs[name]))
    for name, (mean, deviation) in LISTS.items():
        inputs[name] = keras.Input((None,))
        total = keras.ops.sum(inputs[name], axis=1, keepdims=True)
        features.append(layers.Rescaling(1 / deviation, -mean / deviation)(total))
    for name, buckets in WORDS.items():
        inputs[name] = keras.Input((), dtype="string")
        features.append(layers.Embedding(buckets, 8)(layers.Hashing(buckets)(inputs[name])))
    hidden = layers.Dense(64, "relu")(keras.ops.concatenate(features, axis=1))

    outputs = {outputs}
    loss = {loss}
    metrics = {metrics}
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.Adam(0.003), loss, {weights}metrics=metrics)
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


def write_job(path: Path, label: str | Sequence[str], folder: Path) -> list[str]:
    """Writes job.toml and model.py, copies the sample to drops/, and returns remarks for the user."""
    if taken := [name for name in ("job.toml", "model.py", "drops") if (folder / name).exists()]:
        raise ConfigError(f"{folder / taken[0]} exists. Name another directory with --into.")
    sample = Sample(path)
    columns = sample.columns()
    wanted = [label] if isinstance(label, str) else label
    labels = dict.fromkeys(_find_label(each, [column.name for column in columns], sample) for each in wanted)
    profiles = {each.column.name: each for each in sample.profiles(columns)}
    outputs = [choose_output(profiles.pop(name), sample) for name in labels]
    features = [feature for feature in map(choose_feature, profiles.values()) if feature]
    if not features:
        raise InputError("Beside its label, the sample has no column of numbers or of text.")
    features, dropped, trial = _prove(sample, outputs, features)
    copy = path.name.lstrip("._") or "sample"
    try:
        (folder / "drops").mkdir(parents=True)
        shutil.copyfile(path, folder / "drops" / (copy if is_finished(copy) else f"{copy}.{sample.format}"))
        (folder / "model.py").write_text(_model_text(outputs, features), "utf-8")
        (folder / "job.toml").write_text(_job_text(outputs, features, sample.format), "utf-8")
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error.strerror}.") from None
    tasks = " and ".join(f"{each.column.name!r} {each.task}" for each in outputs)
    used = [each.column.name for each in features]
    remarks = [f"The model predicts {tasks}, from {listing(used)}."]
    if texts := _turned_to_text(sample, [profiles[name] for name in used]):
        remarks.append(f"It reads {listing(texts)} as text, since not all of the values are plain numbers.")
    if unused := [name for name in profiles if name not in used and name not in dropped]:
        remarks.append(f"It leaves out {listing(unused)}.")
    remarks += [f"It leaves out {name}, which cannot be read in every record: {why}." for name, why in dropped.items()]
    return [*remarks, *_coverage(sample, trial)]


def _find_label(label: str, names: list[str], sample: Sample) -> str:
    if (found := find_column(label, names)) is None:
        hint = f" If those are values, the file has no header to name its columns. {NEEDS_HEADER}"
        raise InputError(
            f"{sample.path} has no column {label!r}. Found: {listing(names)}." + hint * (sample.format == "csv")
        )
    return found


def _prove(
    sample: Sample, outputs: list[Output], features: list[Feature]
) -> tuple[list[Feature], dict[str, str], Trial]:
    """Decodes the sample as the job will. Features that would cost records are dropped, unless none would be left."""
    labels, dropped = [each.column for each in outputs], {}
    trial = sample.trial([*labels, *(each.column for each in features)])
    if trial.causes:
        unfit = dict(misfits(sample, labels, [each.column for each in features]))
        if 0 < len(unfit) < len(features):
            features, dropped = [each for each in features if each.column.name not in unfit], unfit
            trial = sample.trial([*labels, *(each.column for each in features)])
    if not trial.rows:
        reasons = "".join(f": {sample.describe(each)}" for each in list(trial.examples.values())[:1])
        raise InputError(f"No record of {sample.path} can be read as {sample.format}{reasons}.")
    return features, dropped, trial


def _turned_to_text(sample: Sample, profiles: list[Profile]) -> list[str]:
    numeric = {each.name for each in sample.first_columns if each.dtype in ("int64", "float64")}
    return [each.column.name for each in profiles if each.column.name in numeric and not each.is_numeric]


def _coverage(sample: Sample, trial: Trial) -> Iterator[str]:
    if not trial.causes:
        yield f"The job reads all {trial.rows:,} records of the sample."
        return
    lost = trial.causes.total()
    yield f"The job reads {trial.rows:,} records of the sample. Records that could not be read: {lost:,}."
    for cause, count in trial.causes.most_common():
        yield f"  {count:,} {cause}, such as {sample.describe(trial.examples[cause])}"


def _output_names(outputs: list[Output]) -> dict[str, str]:
    """Each output's name, with its label. Keras names metrics after outputs, and takes few characters there."""
    names: dict[str, str] = {}
    for label in (each.column.name for each in outputs):
        name = re.sub(r"[^A-Za-z0-9_]+", "_", label).strip("_") or "output"
        while name in names:
            name += "_"
        names[name] = label
    return names


def _model_text(outputs: list[Output], features: list[Feature]) -> str:
    tables = {
        table: _python({each.column.name: repr(each.entry) for each in features if each.table == table})
        for table in ("numbers", "lists", "words")
    }

    def per_label(sources: list[str]) -> str:
        by_name = dict(zip(_output_names(outputs), sources, strict=True))
        return _python(by_name, indent="    ") if len(outputs) > 1 else sources[0]

    weights = {name: each.weight for name, each in zip(_output_names(outputs), outputs, strict=True)}
    return _MODEL.format(
        **tables,
        weights=f"loss_weights={weights!r}, " if len(outputs) > 1 else "",
        outputs=per_label([each.layer for each in outputs]),
        loss=per_label([f'"{each.loss}"' for each in outputs]),
        metrics=per_label([f"[{each.metric}]" for each in outputs]),
    )


def _job_text(outputs: list[Output], features: list[Feature], form: str) -> str:
    labels, inputs = [each.column for each in outputs], [each.column for each in features]
    longest = max((each.size for each in inputs if each.ragged), default=0)
    keys: dict[str, object] = {"label": labels[0].name, "classes": labels[0].classes}
    if len(labels) > 1:
        keys = {
            "label": _output_names(outputs),
            "classes": {each.name: each.classes for each in labels if each.classes},
        }
    keys |= {
        "fill": {each.name: each.fill for each in inputs if each.fill is not None},
        "fill_non_finite": any(each.fill_non_finite for each in inputs),
        "max_length": longest if longest > DEFAULT_MAX_LENGTH else None,
    }
    return _JOB.format(model="\n".join(f"{key} = {_toml(value)}" for key, value in keys.items() if value), format=form)


def _python(sources: dict[str, str], indent: str = "") -> str:
    lines = "".join(f"{indent}    {name!r}: {source},\n" for name, source in sources.items())
    return f"{{\n{lines}{indent}}}" if sources else "{}"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
