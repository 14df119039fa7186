"""Compares the columns that the builder's model reads with those that the saved model read."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from streamfit.protocol.errors import ConfigError
from streamfit_connectors.records.names import fold, listing

Fingerprint = dict[str, list[list[str]]]
"""The groups `INPUTS` and `LABELS`, of [place, column, *classes]. Formats 1 and 2 also list their tensors in it."""
INPUTS, LABELS = "inputs", "labels"
MIGRATE = "Undo the change, or carry the state over with `streamfit migrate`, whose `--dry-run` shows what it keeps."

_SHOWN = 5


def refuse_changes(changes: list[str]) -> None:
    """Raises ConfigError with these differences between the builder's model and the saved one, if there are any."""
    if changes:
        raise ConfigError(f"The builder's model differs from the one in the checkpoint:{indented(changes)}\n{MIGRATE}")


def require_same_columns(
    saved: Fingerprint, built: Fingerprint, first_columns: Collection[str], in_any_order: bool = False
) -> None:
    """Refuses columns to which the saved weights would mean something else.

    `first_columns` are those that the source had at first. Any other name is taken for a column's new one.
    `in_any_order` is for inputs that are known to reach the same weights as before.
    """
    places = {column: place for place, column, *_ in saved.get(INPUTS, [])}
    if in_any_order and places.keys() == {column for _, column, *_ in built[INPUTS]}:
        built = built | {INPUTS: [[places[column], column, *classes] for _, column, *classes in built[INPUTS]]}
    if changes := list(_column_changes(saved, built, first_columns)):
        raise ConfigError(
            "The model's inputs or labels, their order or their `classes` differ from those in the checkpoint:"
            f"{indented(changes)}\n{MIGRATE}"
        )


def renamed_inputs(saved: Fingerprint, built: Fingerprint) -> dict[str, str]:
    """The old name of each input column that has a new one in the same place."""
    old, new = ([column for _, column, *_ in each.get(INPUTS, [])] for each in (saved, built))
    return {now: was for was, now in zip(old, new, strict=False) if was not in new and now not in old}


def indented(lines: list[str]) -> str:
    """The first few lines, as a list within a message."""
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN], *more))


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
