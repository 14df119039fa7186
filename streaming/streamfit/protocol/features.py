"""What a model is told of its columns: each feature's kind, and each label's task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

Kind = Literal["number", "number_or_id", "id", "ids", "text", "time", "vector", "numbers", "ignore"]
Task = Literal["binary", "classes", "regression"]
KINDS: tuple[Kind, ...] = get_args(Kind)
TASKS: tuple[Task, ...] = get_args(Task)
TABLE_KEYS = ("min_count", "expire_after", "capacity")
"""The keys that give a feature an id table of its own."""
DEFAULT_LENGTH = 32
LARGEST = 1e15
"""Larger numbers count as this one, so that sums of their squares fit a float32."""
_Count = Annotated[int, Field(strict=True, gt=0)]
_APPLIES_TO = {
    "size": ("vector",),
    "max_length": ("ids", "text", "numbers"),
    "day_first": ("time",),
    "share": ("id", "ids", "text"),
    **dict.fromkeys(TABLE_KEYS, ("number_or_id", "id", "ids", "text")),
}


class DeclaredFeature(BaseModel):
    """An entry of `[features]`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind
    size: _Count | None = None
    max_length: _Count | None = None
    day_first: Annotated[bool, Field(strict=True)] | None = None
    share: str | None = None
    min_count: _Count | None = None
    expire_after: _Count | None = None
    capacity: _Count | None = None

    @property
    def table_settings(self) -> dict[str, int]:
        return {key: value for key in TABLE_KEYS if (value := getattr(self, key))}

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        for key, kinds in _APPLIES_TO.items():
            if getattr(self, key) is not None and self.kind not in kinds:
                raise ValueError(f"`{key}` applies to the kind {' or '.join(kinds)}, not {self.kind}")
        if self.share and self.table_settings:
            raise ValueError(f"it shares the table of {self.share!r}, so set `{next(iter(self.table_settings))}` there")
        return self


class Feature(DeclaredFeature):
    """A column that a model reads."""

    dtype: str | None = None
    """The type that the source gave its values, if it had any when the model was first built."""


class Label(BaseModel):
    """A column that a model predicts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    column: str
    task: Task
    size: int = 1
    """The values in a prediction: one for each class if the task is "classes", and otherwise 1."""
    classes: tuple[str, ...] = ()
    """Their names, unless the column holds their numbers."""

    @property
    def value_names(self) -> list[str]:
        """What each value of a prediction stands for."""
        values = self.classes[-self.size :] or map(str, range(self.size))
        return [f"{self.column} {self.task} {each}" for each in values]


class Features(Mapping[str, Feature]):
    """What a builder with a `features` parameter is given: each feature by its column's name, and `labels`.

    To build a model elsewhere, write `Features({"user": "id", "price": "number"}, {"clicked": "binary"})`.
    """

    def __init__(self, features: Mapping[str, Any], labels: Mapping[str, Any] | None = None) -> None:
        listed = {name: Feature(**_keys(each, "kind")) for name, each in features.items()}
        self._features = {name: each for name, each in listed.items() if each.kind != "ignore"}
        self.labels = {
            name: Label.model_validate({"column": name} | _keys(each, "task")) for name, each in (labels or {}).items()
        }
        """By the names of their outputs."""

    def __getitem__(self, name: str) -> Feature:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return "Features({features!r}, {labels!r})".format(**self.to_json())

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, each in self.items() if each.kind in kinds]

    def to_json(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        groups: dict[str, Mapping[str, BaseModel]] = {"features": self, "labels": self.labels}
        return {
            key: {name: each.model_dump(mode="json", exclude_defaults=True) for name, each in group.items()}
            for key, group in groups.items()
        }


def _keys(value: Any, main: str) -> dict[str, Any]:
    return {main: value} if isinstance(value, str) else dict(value)
