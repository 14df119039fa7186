"""Infers what is to be predicted of a label, and finds the features that give it away."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfit.features.profile import MOST_CLASSES, Profile
from streamfit.protocol.errors import InputError
from streamfit.protocol.features import Features, Label, Task

_FEW_CLASSES = 50
_ROWS_PER_CLASS = 10
"""More than a few texts are classes only if they repeat this often, or a column of ids would pass."""
_RARE = 0.005
_GIVEN_AWAY = {"binary": 0.9, "classes": 0.9, "regression": 0.99}
"""An honest measure of size often explains 0.95 of a number's rank."""
_FEWEST_ROWS = 50


def choose_label(profile: Profile, task: Task | None = None) -> Label:
    """Raises InputError if the column cannot be predicted, or not as that task."""
    name, seen = profile.column.name, sorted(profile.distinct)
    if profile.column.shape or not (profile.is_numeric or profile.column.dtype == "string") or not profile.present:
        raise InputError(f"The label {name!r} must hold one number, flag or class name for each record.")
    if task == "regression":
        if not profile.is_numeric:
            raise InputError(f"The label {name!r} holds text, such as {seen[0]!r}, and regression needs numbers.")
        return Label(column=name, task=task)
    if profile.is_numeric:
        is_share = seen[0] >= 0 and seen[-1] <= 1
        if is_share and (task == "binary" or (profile.is_whole and not task)):
            return Label(column=name, task="binary")
        are_numbered = profile.is_whole and seen == list(range(len(seen)))
        if are_numbered and len(seen) > 1 and (task == "classes" or (not task and not _is_count(profile, len(seen)))):
            return Label(column=name, task="classes", size=len(seen))
        if not task and seen != [-1, 1]:
            return Label(column=name, task="regression")
        if not profile.is_whole:
            raise InputError(f"The label {name!r} has fractions, so its task cannot be {task}.")
        seen = list(map(int, seen))
    most = 2 if task == "binary" else max(_FEW_CLASSES, min(MOST_CLASSES, profile.present // _ROWS_PER_CLASS))
    if len(seen) < 2:
        raise InputError(f"The label {name!r} has only one value so far. List all of them in `classes`.")
    if len(seen) > most:
        count = f"over {MOST_CLASSES:,}" if len(seen) > MOST_CLASSES else len(seen)
        advice = (
            "its task cannot be binary" if task == "binary" else "they look like ids. If not, list them in `classes`"
        )
        raise InputError(
            f"The label {name!r} has {count} different values in {profile.present:,} records, so {advice}."
        )
    return with_classes(name, tuple(map(str, seen)), task)


def _is_count(profile: Profile, values: int) -> bool:
    """Whether the numbers from 0 up thin out, so that a larger one may yet come."""
    shares = np.bincount(profile.values.to_numpy().astype(int), minlength=values) / max(len(profile.values), 1)
    return values > _FEW_CLASSES or (values > 4 and shares[-1] < _RARE and shares[-2] < shares[-3] < shares[-4])


def with_classes(column: str, classes: tuple[str, ...], task: Task | None) -> Label:
    if len(classes) == 2 and task != "classes":
        return Label(column=column, task="binary", classes=classes)
    return Label(column=column, task="classes", size=len(classes), classes=classes)


def describe(label: Label) -> str:
    if label.task == "binary":
        return f"as the chance of {label.classes[1]!r}" if label.classes else "as yes or no"
    return f"as one of {label.size} classes" if label.task == "classes" else "as a number"


def leaks(features: Features, profiles: Mapping[str, Profile]) -> Iterator[str]:
    """Yields a warning for each feature from which a label can be told almost without error."""
    for label in (
        each for each in features.labels.values() if each.column in profiles and not profiles[each.column].is_apart
    ):
        for name in (name for name in features if name in profiles and not profiles[name].column.shape):
            values = profiles[name].head
            # Neighbours in time may well have like labels, so of a time only its absence counts.
            if features[name].kind == "time" or values.equals(values.take(pc.sort_indices(values))):
                values = values.is_null()
            if _explained(values, profiles[label.column].head, label) > _GIVEN_AWAY[label.task]:
                yield (
                    f"{name} gives the label {label.column} away: it alone predicts it almost perfectly. If it is not "
                    'known yet when a prediction is wanted, set it to "ignore" in [features].'
                )


def _explained(values: pa.Array, labels: pa.Array, label: Label) -> float:
    """How much more alike the labels of rows with the nearest values are than those of any two rows, up to 1."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~labels.is_null(nan_is_null=True).to_numpy(False)))
    if len(shuffled) < _FEWEST_ROWS:
        return 0
    values, ranks = values.take(shuffled), pc.rank(labels.take(shuffled), tiebreaker="min").to_numpy().astype(float)

    def unlikeness(ranks: np.ndarray) -> float:
        steps = np.diff(ranks)
        return float(np.sum(steps**2 if label.task == "regression" else steps != 0))

    by_chance = unlikeness(ranks)
    return 1 - unlikeness(ranks[pc.sort_indices(values).to_numpy()]) / by_chance if by_chance >= 10 else 0
