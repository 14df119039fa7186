"""A job's models: that of `[model]`, and one for each of `[challengers]`."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamfit.config.code import Code
from streamfit.config.settings import Settings
from streamfit.config.validation import validate
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.training import BASE

_OF_THE_JOB = (
    *("weight", "deterministic", "max_reject_fraction"),
    *("spike_factor", "spike_patience", "drift_threshold", "score_window"),
)


@dataclass(frozen=True)
class ModelSpec:
    """How one model is built and trained. Its settings are the job's, with its own `model` and `features`."""

    name: str
    builder: Code
    settings: Settings
    definition: str = ""
    """A hash of the builder's name and the model's keys, which shows whether they have been edited."""


class Lineup(dict[str, ModelSpec]):
    """The models by name, `BASE` first."""

    @classmethod
    def of(cls, models: Mapping[str, tuple[Any, Settings]], find: Callable[[Any, str], Code]) -> Lineup:
        """`find` turns a builder as it was given, and its key, into code."""
        specs = (
            ModelSpec(name, find(builder, f"{section_of(name)}.builder"), settings, _definition(builder, settings))
            for name, (builder, settings) in models.items()
        )
        return cls({spec.name: spec for spec in specs})

    @property
    def settings(self) -> Settings:
        return self[BASE].settings

    def spec(self, name: str) -> ModelSpec:
        """`[model]` also stands for a champion whose own section has been removed."""
        return self.get(name) or self[BASE]


def section_of(name: str) -> str:
    return "model" if name == BASE else f"challengers.{name}"


def with_challengers(builder: Any, settings: Settings, challengers: Any) -> dict[str, tuple[Any, Settings]]:
    """Each model's builder and settings. A challenger's keys are laid over those of `[model]`."""
    if not isinstance(challengers, Mapping):
        raise ConfigError('challengers: should be a table of names, such as {"wider": {"options": {...}}}.')
    return {BASE: (builder, settings)} | {
        name: _overlaid(name, keys, builder, settings) for name, keys in challengers.items()
    }


def _overlaid(name: str, keys: Any, builder: Any, settings: Settings) -> tuple[Any, Settings]:
    section = f"challengers.{name}"
    if not isinstance(keys, Mapping):
        raise ConfigError(f"{section}: should be a table of its own, written [challengers.NAME].")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", str(name)) or name in (BASE, "champion"):
        raise ConfigError(f"{section}: a name has letters, digits, `_` and `-`, and is neither {BASE} nor champion.")
    own, base = dict(keys), settings.model
    own_builder, features = own.pop("builder", builder), own.pop("features", {})
    inherited = {key: getattr(base, key) for key in base.model_fields_set}
    if own_builder != builder:
        inherited.pop("options", None)
    elif isinstance(own.get("options"), Mapping):
        own["options"] = base.options | dict(own["options"])
    sections = {"model": inherited | own, "features": features, "cluster": settings.cluster}
    found = validate(
        Settings,
        sections | {"checkpoint": settings.checkpoint},
        lambda place: ".".join([section, *place[place[:1] == ("model",) :]]),
    )
    if differing := [key for key in _OF_THE_JOB if getattr(found.model, key) != getattr(base, key)]:
        raise ConfigError(f"{section}.{differing[0]}: applies to the whole job, so it belongs in [model].")
    if sorted(found.model.labels) != sorted(base.labels):
        raise ConfigError(f"{section}.label: must name the same columns as in [model], or no loss could be compared.")
    update = {"model": found.model, "features": settings.features | found.features, "is_inherited": not found.features}
    return own_builder, settings.model_copy(update=update)


def _definition(builder: Any, settings: Settings) -> str:
    def name_of(value: Any) -> str:
        return getattr(getattr(value, "func", value), "__name__", type(value).__name__)

    keys = settings.model_dump(include={"model", "features"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps([builder, keys], default=name_of, sort_keys=True).encode()).hexdigest()[:12]
