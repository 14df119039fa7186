"""`Trainer`'s keyword arguments, which are a job file's keys without their sections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamfit.config.settings import (
    CheckpointSettings,
    ClusterSettings,
    MetricsSettings,
    ModelSettings,
    PublishSettings,
    Settings,
)
from streamfit.config.validation import nearest, validate
from streamfit.protocol.errors import ConfigError

_PLACES = {
    **{key: ("model", key) for key in ModelSettings.model_fields},
    **{key: ("cluster", key) for key in ClusterSettings.model_fields},
    **{"checkpoint" if key == "path" else key: ("checkpoint", key) for key in CheckpointSettings.model_fields},
    "checkpoint_every": ("checkpoint", "every"),
    **{"publish" if key == "path" else f"publish_{key}": ("publish", key) for key in PublishSettings.model_fields},
    **{f"metrics_{key}": ("metrics", key) for key in MetricsSettings.model_fields},
}


def settings_from_keywords(keywords: Mapping[str, Any]) -> Settings:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in keywords.items():
        if name not in _PLACES:
            raise ConfigError(f"Trainer has no setting `{name}`.{nearest(name, _PLACES)}")
        section, key = _PLACES[name]
        sections.setdefault(section, {})[key] = value
    names = {place: name for name, place in _PLACES.items()}
    return validate(Settings, sections, lambda place: names.get(place[:2], ""))  # type: ignore[arg-type]
