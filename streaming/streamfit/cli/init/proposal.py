"""Proposes a job's features and labels from what a sample's columns hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamfit.cli.init.sample import Sample
from streamfit.config.validation import nearest
from streamfit.features.columns import column_of
from streamfit.features.kinds import Choice, choose_kind
from streamfit.features.labels import choose_label
from streamfit.features.profile import Profile
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.protocol.features import KINDS, LARGEST, TASKS, Feature, Features, Label
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, listing

_MOST_LOST = 0.01
"""The share of the records that one column's stray values may cost."""
_MOST_STARTS = 64


class Proposal:
    """What `init` makes of a sample. `types` gives some columns a kind, and some labels a task."""

    def __init__(self, sample: Sample, labels: Sequence[str], types: Mapping[str, str]) -> None:
        self._sample = sample
        columns = sample.columns()
        names = [each.name for each in columns]
        wanted = list(dict.fromkeys(self._found(each, names) for each in labels))
        self._types = {self._found(name, names): kind for name, kind in types.items()}
        for name, kind in self._types.items():
            if kind not in (known := TASKS if name in wanted else KINDS):
                raise ConfigError(f"--type: {name} can be {', '.join(known)}, not {kind!r}.{nearest(kind, known)}")
        self.profiles = sample.profiles(columns)
        self._overlook_stray_words(wanted)
        self.labels = {name: choose_label(self.profiles[name], self._types.get(name)) for name in wanted}  # type: ignore[arg-type]
        self.choices = {name: self._choice(each) for name, each in self.profiles.items() if name not in wanted}
        self.trial = sample.trial(self._columns())
        if self.trial.causes:
            self._leave_out_misfits()
        if not self.features:
            raise InputError("Beside its label, the sample has no column to learn from. --type can name one.")
        if not self.trial.rows:
            raise sample.unreadable(self.trial)

    @property
    def features(self) -> Features:
        return Features({name: each.feature for name, each in self.choices.items()}, self.labels)

    def starts(self) -> dict[str, list[float]]:
        """Each number's mean and deviation among the first records, without their outliers."""
        singles = self.features.of_kind("number", "number_or_id")
        names = [name for name, each in self.labels.items() if each.task == "regression"]
        starts = {}
        for name in names + singles * (len(singles) <= _MOST_STARTS):
            if self.profiles[name].is_numeric and len(values := self.profiles[name].values):
                numbers = values.to_numpy(zero_copy_only=False).astype(float).clip(-LARGEST, LARGEST)
                numbers = numbers.clip(*np.quantile(numbers, [0.001, 0.999]))
                starts[name] = [float(f"{numbers.mean():.6g}"), float(f"{numbers.std():.3g}")]
        return starts

    def _found(self, name: str, names: list[str]) -> str:
        if (found := find_column(name, names)) is None:
            keys, hint = self._sample.keys, nearest(name, names)
            if not hint and keys["format"] == "csv" and ("columns" not in keys or names[0] == "c1"):
                hint = " If it has no header, name its fields with --columns, or call them c1, c2 and so on."
            raise InputError(f"{self._sample.name} has no column {name!r}. Found: {listing(names)}.{hint}")
        return found

    def _overlook_stray_words(self, labels: Sequence[str]) -> None:
        """A few words among measurements are bad values, and do not make ids of them. Among whole numbers they do."""
        first = {each.name: each.dtype for each in self._sample.first_columns}
        doubtful = [
            replace(each.column, dtype="float64")
            for name, each in self.profiles.items()
            if each.column.dtype == "string"
            and (
                first.get(name) == "float64"
                or (first.get(name) == "int64" and name in labels)
                or self._types.get(name) in ("number", "number_or_id", "regression")
            )
        ]
        for name, numbers in self._sample.profiles(doubtful).items() if doubtful else ():
            is_mostly = numbers.present >= (1 - _MOST_LOST) * self.profiles[name].present
            if is_mostly or (numbers.present and (name in self._types or name in labels)):
                self.profiles[name] = numbers

    def _choice(self, profile: Profile) -> Choice:
        name, inferred = profile.column.name, choose_kind(profile)
        if not (kind := self._types.get(name)):
            return inferred
        if kind == inferred.feature.kind:
            return inferred._replace(reason="as --type says")
        size = int(max(profile.lengths, default=1)) if kind == "vector" else None
        return Choice(
            Feature.model_validate({"kind": kind, "dtype": profile.column.dtype, "size": size}), "as --type says"
        )

    def _columns(self) -> list[Column]:
        return [*map(_label_column, self.labels.values()), *(column_of(*each) for each in self.features.items())]

    def _leave_out_misfits(self) -> None:
        """Leaves out the inferred features that would cost many records, unless none would be left."""
        columns = self._columns()
        labels, features = columns[: len(self.labels)], columns[len(self.labels) :]
        unfit = dict(self._misfits(labels, [each for each in features if each.name not in self._types]))
        if 0 < len(unfit) < len(features):
            self.choices |= {name: Choice(Feature(kind="ignore"), why) for name, why in unfit.items()}
            self.trial = self._sample.trial(self._columns())

    def _misfits(self, labels: Sequence[Column], features: Sequence[Column]) -> Iterator[tuple[str, str]]:
        """Finds them by bisection, each with the reason."""
        sample = self._sample
        best = sample.trial(labels)

        def search(suspects: Sequence[Column]) -> Iterator[tuple[str, str]]:
            if sample.trial([*labels, *suspects]).rows >= (1 - _MOST_LOST) * best.rows:
                return
            if middle := len(suspects) // 2:
                yield from search(suspects[:middle])
                yield from search(suspects[middle:])
            else:
                own = [each for each in sample.trial(suspects).examples.values() if each not in best.examples.values()]
                yield suspects[0].name, f"it often cannot be read: {own[0] if own else 'its values fit no one type'}"

        return search(features)


def _label_column(label: Label) -> Column:
    return Column(label.column, "float32", classes=label.classes, interval=(0, 1) if label.task == "binary" else None)
