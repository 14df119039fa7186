"""Pairs the layers of an edited model with the saved ones for a migration, in which any may be new or gone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache

from streamfit.store import fingerprint
from streamfit.store.layout import Entry, input_key
from streamfit.store.manifest import ModelRecord
from streamfit.store.matching import Side, Traits

_HEADS = ("Output", "Stack")

Pairs = list[tuple[Entry, Entry]]
Test = Callable[[Traits, Traits], object]


class LoosePairing:
    """Goes by names, then from the outputs back, and then from the inputs on. Each pair helps to tell others."""

    def __init__(
        self,
        saved: ModelRecord,
        built: ModelRecord,
        outputs: tuple[Sequence[Sequence[str]], Sequence[Sequence[str]]],
        only_inputs: tuple[str | None, str | None],
    ) -> None:
        """Both are given for each side: every output's label and name, and the column of a model that has one."""
        renamed = fingerprint.renamed_inputs(saved.fingerprint, built.fingerprint)
        self.pairs = {input_key(new): input_key(old) for new, old in renamed.items() if new not in saved.fields}
        """The saved key of each entry that has one, and of each column that has a new name."""
        columns = (None, None) if all(only_inputs) else only_inputs
        self.saved = Side(_with_column(saved.layout, columns[0]), {})
        self.built = Side(_with_column(built.layout, columns[1]), dict(self.pairs))
        self._columns = cache(self._columns_reaching)
        found = self._outputs(*outputs)
        while found := found or next(filter(None, self._candidates()), []):
            for old, new in found:
                self.pairs[new.key] = self.built.known[new.key] = self.saved.known[old.key] = old.key
            found = []

    def _outputs(self, old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> Pairs:
        numbers = {0: 0} if len(old) == len(new) == 1 else {}
        for trait in (0, 1):
            was, now = ([each[trait] for each in side] for side in (old, new))
            for number, name in enumerate(now):
                is_free = number not in numbers and name in was and was.index(name) not in numbers.values()
                if name and is_free and was.count(name) == now.count(name) == 1:
                    numbers[number] = was.index(name)
        keys = [(f"(output {before + 1})", f"(output {number + 1})") for number, before in numbers.items()]
        return [
            (self.saved.entries[was], self.built.entries[now])
            for was, now in keys
            if was in self.saved.entries and now in self.built.entries
        ]

    def _candidates(self) -> Iterator[Pairs]:
        """The pairs that each rule would make, the strongest rule first."""
        sides = self.saved.unpaired(), self.built.unpaired()

        def groups(mark: Callable[[Traits], Hashable], anywhere: bool = False) -> list[tuple[list[Traits], ...]]:
            found: dict[Hashable, tuple[list[Traits], ...]] = defaultdict(lambda: ([], []))
            for side, unpaired in enumerate(sides):
                for it in (each for each in unpaired if anywhere or each.parent != "?"):
                    if (it.entry.role != "output" or it.entry.parent) and (value := mark(it)):
                        kind = it.entry.holds if it.entry.role == "layer" else it.entry.role
                        found[anywhere or it.parent, kind, value][side].append(it)
            return [each for each in found.values() if all(each)]

        def unique(mark: Callable[[Traits], Hashable], anywhere: bool = False) -> Pairs:
            return [(old[0].entry, new[0].entry) for old, new in groups(mark, anywhere) if len(old) == len(new) == 1]

        def where(*tests: Test) -> Pairs:
            """Layers that pass every test with each other, and with no other."""
            found = []
            for old, new in groups(lambda it: it.entry.role == "layer"):
                passing = [(a, b) for a in old for b in new if all(test(a, b) for test in (self._may_be_one, *tests))]
                olds, news = ([id(each[side]) for each in passing] for side in (0, 1))
                found += [(a.entry, b.entry) for a, b in passing if olds.count(id(a)) == news.count(id(b)) == 1]
            return found

        listed = [
            [sorted((it.entry for it in side), key=lambda each: each.index) for side in group]
            for group in groups(lambda it: it.entry.attribute)
        ]
        yield unique(lambda it: it.entry.name)
        yield [pair for old, new in listed if len(old) == len(new) for pair in zip(old, new, strict=True)]
        yield unique(self._heads)
        yield unique(lambda it: bool(it.feeds) and "?" not in _sources(it) and (it.state, it.feeds))
        yield unique(lambda it: it.entry.role == "layer" and it.entry.name, anywhere=True)
        yield where(_share_feeds, _share_consumers)
        yield where(_share_feeds, self._fits)
        yield where(_share_consumers, self._fits)
        yield [
            (old[-1], new[-1]) for old, new in listed if _is_last(old[-1], self.saved) and _is_last(new[-1], self.built)
        ]
        yield where(lambda old, new: old.state == new.state)
        yield where(_share_feeds)
        yield where(_share_consumers)
        yield [(old[0], new[0]) for old, new in listed]
        yield where()

    def _heads(self, it: Traits) -> tuple[str, ...]:
        """The outputs that a layer feeds, which both models have."""
        consumers = (self.saved.entries[key] for key, _ in it.consumers if key != "?")
        return tuple(sorted({each.key for each in consumers if each.role == "output" or each.holds in _HEADS}))

    def _fits(self, old: Traits, new: Traits) -> bool:
        """Whether the layer has at least as many units as before."""
        was, now = (
            [each.shape[-1:] for each in side.entries.values() if each.parent == it.entry.key and each.role == "weight"]
            for side, it in ((self.saved, old), (self.built, new))
        )
        return was <= now

    def _may_be_one(self, old: Traits, new: Traits) -> bool:
        """One column's embedding is not another's, and two given names that differ mean two layers."""
        was, now = self._columns(self.saved, old.entry.key), self._columns(self.built, new.entry.key)
        return not (was and now and was.isdisjoint(now)) and not (old.entry.name and new.entry.name)

    def _columns_reaching(self, side: Side, key: str) -> set[str]:
        reached, pending = set(), [key]
        while pending:
            if (source := pending.pop()) not in reached:
                reached.add(source)
                pending += (
                    (each for place in side.entries[source].feeds for each in place) if source in side.entries else ()
                )
        return {side.saved_key(each) for each in reached if each not in side.entries}


def _is_last(entry: Entry, side: Side) -> bool:
    """Whether it ends its list, and so is likely to make the prediction."""
    beside = (
        each for each in side.entries.values() if (each.parent, each.attribute) == (entry.parent, entry.attribute)
    )
    return entry.index == max(each.index for each in beside)


def _sources(it: Traits) -> set[str]:
    return {source for place in it.feeds for source in place}


def _share_feeds(old: Traits, new: Traits) -> object:
    return (_sources(old) & _sources(new)) - {"?"}


def _share_consumers(old: Traits, new: Traits) -> object:
    return ({key for key, _ in old.consumers} & {key for key, _ in new.consumers}) - {"?"}


def _with_column(layout: Sequence[Entry], column: str | None) -> list[Entry]:
    """Calls a model's only input by its column, as a model with several would."""

    def renamed(entry: Entry) -> Entry:
        own = {input_key("1"): input_key(column)} if column and not entry.parent else {}
        return entry.model_copy(
            update={"feeds": tuple(tuple(own.get(each, each) for each in place) for place in entry.feeds)}
        )

    return list(map(renamed, layout))
