"""Pairs the tensors of the builder's model with those of a checkpoint, and refuses to guess."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from streamfit.protocol.errors import ConfigError
from streamfit.store import fingerprint
from streamfit.store.layout import OPTIMIZER, Entry, input_key
from streamfit.store.manifest import ModelRecord


def match(saved: ModelRecord, built: ModelRecord) -> dict[str, str]:
    """Returns the saved key for each of the built model's keys. Raises ConfigError if the state does not fit."""
    renamed = fingerprint.renamed_inputs(saved.fingerprint, built.fingerprint)
    pairing = _Pairing(saved.layout, built.layout, {input_key(new): input_key(old) for new, old in renamed.items()})
    fingerprint.refuse_changes(list(pairing.changes()))
    rewired = list(pairing.rewired())
    in_any_order = not rewired and pairing.covers_input_order()
    fingerprint.require_same_columns(saved.fingerprint, built.fingerprint, saved.fields, in_any_order)
    pairing.refuse_ambiguity()
    fingerprint.refuse_changes(rewired)
    return pairing.pairs


class Traits(NamedTuple):
    """What can tell an entry from others. Other entries are given by their saved keys, or as "?" until paired."""

    entry: Entry
    parent: str
    state: Hashable
    """The types and shapes of all that is in it."""
    feeds: tuple[frozenset[str], ...]
    consumers: tuple[tuple[str, int], ...]


_Rule = Callable[[Traits], Hashable]
_BY_STRUCTURE: tuple[_Rule, ...] = (
    lambda it: (it.state, it.feeds),
    lambda it: (it.state, it.feeds, it.entry.config),
    lambda it: (it.state, it.feeds, it.consumers),
    lambda it: (it.state, it.consumers),
    lambda it: (it.state, it.entry.config),
    lambda it: it.state,
)


class Side:
    """One side of a pairing."""

    def __init__(self, layout: Sequence[Entry], known: dict[str, str]) -> None:
        self.entries = {entry.key: entry for entry in layout}
        self.known = known
        """The saved key of each entry that is paired, and of each input that was renamed."""
        self._consumers: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._state: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for entry in layout:
            for owner in self._lineage(entry) if entry.is_state else ():
                if entry.role != "optimizer" or owner is entry:
                    self._state[owner.key].append((entry.role, entry.holds))
        for entry in filter(self.depends_on_feeds, layout):
            for place, sources in enumerate(entry.feeds):
                for source in sources:
                    self._consumers[source].append((entry.key, place))

    def saved_key(self, key: str) -> str:
        return self.known.get(key, "?" if key in self.entries else key)

    def places(self, entry: Entry) -> tuple[frozenset[str], ...]:
        return tuple(frozenset(map(self.saved_key, sources)) for sources in entry.feeds)

    def unpaired(self) -> list[Traits]:
        return [
            Traits(
                entry,
                self.saved_key(entry.parent),
                tuple(sorted(self._state[key])),
                self.places(entry),
                tuple(sorted((self.saved_key(consumer), place) for consumer, place in self._consumers[key])),
            )
            for key, entry in self.entries.items()
            if key not in self.known
        ]

    def depends_on_feeds(self, entry: Entry) -> bool:
        """False for a layer with only random state, which means the same anywhere."""
        return entry.role == "output" or any(role != "seed" for role, _ in self._state[entry.key])

    def label(self, key: str) -> str:
        """The path of the names that the user's own code shows."""
        if key not in self.entries:
            return f"input {key[1:-1]}"
        steps = (
            each.name or (each.attribute and each.key.rpartition("/")[2]) or each.automatic_name
            for each in self._lineage(self.entries[key])
        )
        return "/".join(reversed(list(steps)))

    def _lineage(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        if entry.parent:
            yield from self._lineage(self.entries[entry.parent])


class _Pairing:
    """Pairs entries by the strongest rule that singles some out, again and again, as each pair identifies others."""

    def __init__(self, saved: Sequence[Entry], built: Sequence[Entry], renamed_inputs: dict[str, str]) -> None:
        self._saved, self._built = Side(saved, {}), Side(built, renamed_inputs)
        self.pairs: dict[str, str] = {}
        found = list(zip(saved, built, strict=True)) if _without_automatic(saved) == _without_automatic(built) else []
        while found := found or next(filter(None, self._candidates()), []):
            for old, new in found:
                self.pairs[new.key] = self._built.known[new.key] = self._saved.known[old.key] = old.key
            found = []

    def _candidates(self) -> Iterator[list[tuple[Entry, Entry]]]:
        """The pairs that each rule would make, the strongest rule first."""
        sides = self._saved.unpaired(), self._built.unpaired()

        def groups(rule: _Rule, anywhere: bool = False) -> list[tuple[list[Entry], list[Entry]]]:
            found: dict[Hashable, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
            for side, unpaired in enumerate(sides):
                for it in unpaired:
                    if (anywhere or it.parent != "?") and (mark := rule(it)):
                        found[anywhere or it.parent, it.entry.role, mark][side].append(it.entry)
            return [(old, new) for old, new in found.values() if old and new]

        def unique(rule: _Rule, anywhere: bool = False) -> list[tuple[Entry, Entry]]:
            return [(old[0], new[0]) for old, new in groups(rule, anywhere) if len(old) == len(new) == 1]

        def in_order(rule: _Rule) -> list[tuple[Entry, Entry]]:
            ordered = ([sorted(side, key=lambda each: each.index) for side in group] for group in groups(rule))
            return [pair for old, new in ordered for pair in zip(old, new, strict=False)]

        yield unique(lambda it: it.entry.name)
        yield in_order(lambda it: it.entry.attribute)
        yield from map(unique, _BY_STRUCTURE)
        # The user may settle a tie by giving a layer the name that Keras had chosen for it.
        was = {id(it.entry): it.entry.automatic_name for it in sides[0]}
        for anywhere in (False, True):
            yield unique(lambda it: (name := it.entry.name or was.get(id(it.entry))) and (name, it.state), anywhere)
        yield _interchangeable(groups(lambda it: it.feeds and (it.state, it.feeds, it.consumers)))
        yield unique(lambda it: it.state, anywhere=True)  # as when layers were moved into a nested model
        yield in_order(lambda it: it.state if it.state == (("seed", "int64[2]"),) else None)
        if [self.pairs[key] for key in self._built.entries if key in self.pairs] == [
            key for key in self._saved.entries if key in self._saved.known
        ]:  # nothing has moved, so neither have the slots that an optimizer ties to no weight
            yield in_order(lambda it: it.parent == OPTIMIZER and it.state)
        # What is left cannot fit. Pairing it lets the refusal say what it was.
        yield unique(lambda it: (it.entry.holds, it.feeds))
        yield unique(lambda it: it.entry.holds)

    def _paired(self) -> Iterator[tuple[Entry, Entry]]:
        return (
            (self._saved.entries[self.pairs[key]], new) for key, new in self._built.entries.items() if key in self.pairs
        )

    def changes(self) -> Iterator[str]:
        """Describes the state that has another shape, or that only one side has."""
        was, now = (side.entries[OPTIMIZER].holds for side in (self._saved, self._built))
        if was != now:
            yield f"optimizer: was {was}, is now {now}"
            return
        changed = [(self._built.label(new.key), old.holds, new) for old, new in self._paired() if new.is_state]
        changed = [each for each in changed if each[1] != each[2].holds]
        lines = [(new.role, f"{label}: was {holds}, is now {new.holds}") for label, holds, new in changed]
        lost, added = ([it.entry for it in side.unpaired() if it.entry.is_state] for side in (self._saved, self._built))
        if Counter(each.holds for each in lost) != Counter(each.holds for each in added):
            lines += [(each.role, f"{self._saved.label(each.key)}: was {each.holds}, is now absent") for each in lost]
            lines += [(each.role, f"{self._built.label(each.key)}: was absent, is now {each.holds}") for each in added]
        yield from [line for role, line in lines if role != "optimizer"] or [line for _, line in lines]

    def refuse_ambiguity(self) -> None:
        """Raises if state is left unpaired. Once `changes` has found none, all of it has a like on the other side."""
        if not any(it.entry.is_state for it in self._built.unpaired()):
            return
        saved, built = (
            [it.entry for it in side.unpaired() if it.state and it.parent != "?"] for side in (self._saved, self._built)
        )
        raise ConfigError(
            "The builder's model has changed, and nothing tells which of the checkpoint's weights belong to these:\n"
            f"  {', '.join(self._built.label(each.key) for each in built)}\n"
            "Undo the change, or give each the `name` that it has in the checkpoint: "
            f"{', '.join(each.name or each.automatic_name for each in saved)}."
        )

    def rewired(self) -> Iterator[str]:
        """Describes the layers and outputs that get another's values. A new or a removed shortcut is not such."""
        taken = {(old.parent, old.attribute) for old in self._saved.entries.values() if old.attribute}
        for old, new in self._paired():
            if self._built.saved_key(new.parent) != old.parent or new.role == "optimizer":
                continue
            label = self._built.label(new.key)
            if new.attribute != old.attribute and (old.parent, new.attribute) in taken:
                yield f"{label}: was the attribute {old.attribute}, is now {new.attribute}"
            places = zip(self._saved.places(old), self._built.places(new), strict=False)
            is_fed_otherwise = any(not (was <= now or now <= was or "?" in was | now) for was, now in places)
            if is_fed_otherwise and self._built.depends_on_feeds(new):
                was, now = (
                    ", ".join(" with ".join(map(side.label, sources)) for sources in entry.feeds)
                    for side, entry in ((self._saved, old), (self._built, new))
                )
                yield f"{label}: was fed by {was}; is now fed by {now}"

    def covers_input_order(self) -> bool:
        """Whether `rewired` has followed each input, by its column, to every layer that it reaches."""
        inputs = {source for _, new in self._paired() if not new.parent for place in new.feeds for source in place}
        return (
            any(not new.parent and new.role == "output" for _, new in self._paired())
            and len(inputs - self._built.entries.keys()) > 1
            and len(self.pairs) == len(self._built.entries) == len(self._saved.entries)
            and all(len(old.feeds) == len(new.feeds) for old, new in self._paired())
        )


def _interchangeable(ties: list[tuple[list[Entry], list[Entry]]]) -> list[tuple[Entry, Entry]]:
    """Pairs one layer of like branches, which give the same result either way. That decides the rest of its branch.

    It pairs none if the branches differ in settings that have been edited.
    """
    configs = [[Counter(each.config for each in side) for side in tie] for tie in ties]
    if not ties or not all(old == new or len(old) == len(new) == 1 for old, new in configs):
        return []
    (first, *_), built = ties[0]
    return [(first, next((each for each in built if each.config == first.config), built[0]))]


def _without_automatic(layout: Sequence[Entry]) -> list[Entry]:
    return [entry.model_copy(update={"automatic_name": ""}) for entry in layout]
