"""Settles a job's features: from its settings and its first records, and from then on from its checkpoint."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamfit.config.settings import ModelSettings, Settings
from streamfit.features.kinds import Choice, choose_kind
from streamfit.features.labels import choose_label, with_classes
from streamfit.features.profile import Profile
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.protocol.features import TABLE_KEYS, DeclaredFeature, Feature, Features, Label, Task
from streamfit.store.fingerprint import MIGRATE, indented, refuse_changes
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.names import find_column, listing, parents_of


@dataclass
class Chooser:
    """Chooses a new or an edited model's features. What is declared beats `previous`, and that the records."""

    settings: Settings
    fields: Sequence[Column]
    previous: Features | None = None
    """Those of the model that is migrated. A column that it does not read is added only if the job names it."""
    reasons: dict[str, str] = field(default_factory=dict)
    """For each column whose kind was inferred."""

    def __post_init__(self) -> None:
        model = self.settings.model
        self._fields = {each.name: each for each in self.fields}
        self._declared = {self._found(name): each for name, each in self.settings.features.items()}
        spoken_for = {self._found(name) for name in (*model.labels, model.weight) if name}
        if twice := [name for name, each in self._declared.items() if name in spoken_for and each.kind != "ignore"]:
            raise ConfigError(f"features: {twice[0]!r} is a label or the weight. `task` says how a label is predicted.")
        previous = list(self.previous or ())
        offered = map(self._found, _inputs(model)) if model.inputs else previous or self._fields
        wanted = [name for name in dict.fromkeys([*offered, *self._declared]) if name not in spoken_for]
        # The order stays, as the ids that are made of two features depend on it.
        self._names = [
            *(name for name in previous if name in wanted),
            *(name for name in wanted if name not in previous),
        ]
        self._refuse_misspellings()

    @property
    def needs_records(self) -> bool:
        undecided = (name for name in label_columns(self.settings.model).values() if not self._known_label(name))
        return any(name not in self._declared and name not in (self.previous or {}) for name in self._names) or any(
            undecided
        )

    def choose(self, profiles: Mapping[str, Profile]) -> Features:
        model = self.settings.model
        labels = {
            output: self._known_label(name) or choose_label(self._profile(name, profiles), _task(name, model))
            for output, name in label_columns(model).items()
            if not ((found := self._fields.get(self._found(name))) and found.shape)
        }
        features = {name: self._feature(name, profiles) for name in self._names}
        for name, each in features.items():
            if each.share:
                features[name] = each.model_copy(update={"share": self._owner(name, each, features)})
        return Features(features, labels)

    def _known_label(self, column: str) -> Label | None:
        model = self.settings.model
        earlier = (
            (each for each in self.previous.labels.values() if each.column == column) if self.previous else iter(())
        )
        same = (each for each in earlier if _task(column, model) in (None, each.task))
        return _declared_label(column, model) or next(same, None)

    def _found(self, name: str) -> str:
        return find_column(name, self._fields) or name

    def _profile(self, name: str, profiles: Mapping[str, Profile]) -> Profile:
        name = self._found(name)
        return profiles.get(name) or Profile(self._fields.get(name) or Column(name, "string"))

    def _feature(self, name: str, profiles: Mapping[str, Profile]) -> Feature:
        profile = self._profile(name, profiles)
        declared = self._declared.get(name)
        if self.previous and name in self.previous and not (declared and _change(name, declared, self.previous)):
            return _with_edits(self.previous[name], declared) if declared else self.previous[name]
        if not declared:
            feature, self.reasons[name] = choose_kind(profile)
            return feature
        return declare(name, declared, profile.column if name in self._fields else None).feature

    def _owner(self, name: str, feature: Feature, features: Mapping[str, Feature]) -> str:
        owner = features.get(shared := self._found(str(feature.share)))
        kinds = ("text",) if feature.kind == "text" else ("id", "ids")
        if owner is None or owner.kind not in kinds or owner.share:
            raise ConfigError(
                f"features: {name!r} can only share the table of a feature of the kind {' or '.join(kinds)} that has "
                f"no `share` itself, and {feature.share!r} is {'none' if owner else 'no feature'}."
            )
        return shared

    def _refuse_misspellings(self) -> None:
        """A field may first come later. But one that is nearly another's name would stay missing for ever."""
        others = [name for name in self._fields if name not in self._declared]
        for name in (name for name in self._names if name not in self._fields and name not in (self.previous or {})):
            close = difflib.get_close_matches(name, others, n=1, cutoff=0.8)
            if name in parents_of(self._fields):
                close = [each for each in self._fields if each.startswith(f"{name}.")]
            if close:
                hint = " Write a dotted name in quotes." if "." in close[0] else ""
                raise InputError(
                    f"The source has no column {name!r}. Did you mean {listing(close)}?{hint} "
                    "A column that has not appeared yet can be added with `types`."
                )


def declare(name: str, declared: DeclaredFeature, column: Column | None) -> Choice:
    """The feature that is declared for a column, if the source has that."""
    keys: dict[str, Any] = dict(declared) | {"dtype": column and column.dtype}
    if declared.kind == "vector" and not declared.size:
        if not (column and column.shape):
            raise ConfigError(f'features: say how many numbers {name!r} holds: {{ kind = "vector", size = 16 }}.')
        keys["size"] = column.size
    return Choice(Feature(**keys), "as declared")


def kept(stored: Mapping[str, Any] | None, settings: Settings) -> Features:
    """The checkpoint's features, with the settings that may change. Raises ConfigError if others have."""
    if stored is None:
        refuse_changes(["the builder now has a parameter `features`, and the checkpoint holds none"])
    saved = Features(**stored or {})
    declared = {find_column(name, saved) or name: each for name, each in settings.features.items()}
    if changes := [*_feature_changes(saved, declared, settings.model), *_label_changes(saved, settings.model)]:
        raise ConfigError(
            f"The job's features or labels differ from those in the checkpoint:{indented(changes)}\n{MIGRATE}"
        )
    features = {name: _with_edits(each, declared[name]) if name in declared else each for name, each in saved.items()}
    columns = label_columns(settings.model)
    labels = {output: _declared_label(columns[output], settings.model) or each for output, each in saved.labels.items()}
    return Features(features, labels)


def unused_inputs(features: Features, settings: Settings) -> str:
    """Lists the columns that `inputs` names, and that are neither features nor declared to be ignored."""
    known = [*features, *settings.features]
    return listing([name for name in _inputs(settings.model) if not find_column(name, known)])


def _with_edits(saved: Feature, declared: DeclaredFeature) -> Feature:
    # These two may have been inferred, so leaving them out keeps them.
    edits = declared.model_dump(include={"max_length", "day_first"}, exclude_none=True)
    return saved.model_copy(update=edits | declared.model_dump(include=set(TABLE_KEYS)))


def label_columns(model: ModelSettings) -> dict[str, str]:
    """The labels that are single columns, by the names of their outputs."""
    if isinstance(model.label, dict):
        return {output: column for output, column in model.label.items() if isinstance(column, str)}
    return {name: name for name in model.labels}


def _inputs(model: ModelSettings) -> tuple[str, ...]:
    return (model.inputs,) if isinstance(model.inputs, str) else model.inputs or ()


def _task(column: str, model: ModelSettings) -> Task | None:
    if not isinstance(model.task, dict):
        return model.task
    if unknown := [name for name in model.task if name not in model.labels]:
        raise ConfigError(f"`task` names {listing(unknown)}, but the labels are {listing(model.labels)}.")
    return model.task.get(column)


def _declared_label(column: str, model: ModelSettings) -> Label | None:
    """The label, if the settings leave nothing to infer."""
    task, classes = _task(column, model), model.classes.get(column)
    if classes and (task == "regression" or (task == "binary" and len(classes) != 2)):
        raise ConfigError(f"The label {column!r} has {len(classes)} `classes`, so its `task` cannot be {task}.")
    if classes:
        return with_classes(column, classes, task)
    return Label(column=column, task=task) if task and task != "classes" else None


def _change(name: str, now: DeclaredFeature, saved: Features) -> str | None:
    """Describes a declaration under which the saved weights would mean something else."""
    was = saved.get(name) or Feature(kind="ignore")
    share = now.share and (find_column(now.share, saved) or now.share)
    if was.kind != now.kind:
        return f"{name}: was {was.kind if name in saved else 'no feature'}, is now {now.kind}"
    if was.share != share:
        return f"{name}: shared {was.share or 'no table'}, now shares {share or 'none'}"
    return f"{name}: had {was.size} numbers, now has {now.size}" if now.size and was.size != now.size else None


def _feature_changes(saved: Features, declared: Mapping[str, DeclaredFeature], model: ModelSettings) -> Iterator[str]:
    yield from filter(None, (_change(name, now, saved) for name, now in declared.items()))
    chosen = {find_column(name, saved) for name in _inputs(model)}
    for name in (name for name in saved if chosen and name not in chosen and name not in declared):
        yield f"{name}: was {saved[name].kind}, is now not among `inputs`"


def _label_changes(saved: Features, model: ModelSettings) -> Iterator[str]:
    columns = label_columns(model)
    for output, was in saved.labels.items():
        if output not in columns:
            yield f"{output}: was a label, is now none"
        elif (task := _task(columns[output], model)) and task != was.task:
            yield f"{output}: its task was {was.task}, is now {task}"
