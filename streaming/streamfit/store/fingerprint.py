"""Compares the model that the builder makes now with the one that was saved."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import zip_longest

from streamfit.protocol.errors import ConfigError
from streamfit_connectors.records.names import fold, listing

Fingerprint = dict[str, list[list[str]]]
"""Groups of [name, description]. Only the saved groups are compared, so an older checkpoint may lack some."""
INPUTS, LABELS = "inputs", "labels"
"""Groups whose entries are [place, column, *classes] instead."""
_SHOWN = 5


def differences(saved: Fingerprint, built: Fingerprint) -> str:
    """An indented line for each, or nothing."""
    return _indented([*_tensor_changes(saved, built), *_column_changes(saved, built, ())])


def require_same_model(saved: Fingerprint, built: Fingerprint, first_columns: Collection[str] = ()) -> None:
    """Refuses a model to which the saved weights would mean something else.

    `first_columns` are those that the source had at first. Any other name is taken for a column's new one.
    """
    if listed := _indented(list(_tensor_changes(saved, built))):
        raise ConfigError(
            f"The builder's model differs from the one in the checkpoint:{listed}\n"
            "Undo the change, or train the new model under a new checkpoint path."
        )
    if listed := _indented(list(_column_changes(saved, built, first_columns))):
        raise ConfigError(
            f"The columns of `inputs` or `label`, or their `classes`, differ from those in the checkpoint:{listed}\n"
            "Undo the change, or train under a new checkpoint path, where `warm_start` can bring the weights."
        )


def _indented(lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN], *more))


def _tensor_changes(saved: Fingerprint, built: Fingerprint) -> Iterator[str]:
    for group in (group for group in saved if group not in (INPUTS, LABELS)):
        for old, new in zip_longest(saved[group], built.get(group, []), fillvalue=list[str]()):
            if old[1:] != new[1:]:
                was, now = (entry[1] if entry else "absent" for entry in (old, new))
                yield f"{group}, {(new or old)[0]}: was {was}, is now {now}"


def _column_changes(saved: Fingerprint, built: Fingerprint, first_columns: Collection[str]) -> Iterator[str]:
    """A column may be renamed and a class may be appended, but neither may take another's place."""
    for group in (INPUTS, LABELS):
        before = {place: rest for place, *rest in saved.get(group, [])}
        after = {place: rest for place, *rest in built.get(group, [])}
        known = {*first_columns, *(column for column, *_ in before.values())}
        folded = set(map(fold, known))
        left = {column: place for place, (column, *_) in before.items() if after.get(place, [""])[0] != column}
        for place, (column, *classes) in after.items():
            if place not in before:
                if column in left:
                    yield f"{column!r}: was {left[column]}, is now {place}"
                continue
            was, *old_classes = before[place]
            is_another = column in known or (fold(column) != fold(was) and fold(column) in folded)
            if column != was and is_another:
                yield f"{place}: was {was!r}, is now {column!r}"
            elif not _extends(old_classes, classes):
                yield f"classes of {column!r}: were {listing(old_classes)}, are now {listing(classes) or 'none'}"


def _extends(old: list[str], new: list[str]) -> bool:
    """Whether every old class keeps its number, perhaps in another spelling."""
    pairs = zip(old, new, strict=False)
    return len(new) >= len(old) and all(a == b or (fold(a) == fold(b) and b not in old) for a, b in pairs)
