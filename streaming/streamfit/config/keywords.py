"""`Trainer`'s keyword arguments, which are a job file's keys without their sections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamfit.config.settings import SECTION_KEYS, Settings
from streamfit.config.validation import nearest, validate
from streamfit.protocol.errors import ConfigError


def _keyword(section: str, key: str) -> str:
    if key == "path":
        return section
    return f"{section}_{key}" if section in ("publish", "metrics") or key == "every" else key


_PLACES = {_keyword(section, key): (section, key) for section, keys in SECTION_KEYS.items() for key in keys}


def settings_from_keywords(keywords: Mapping[str, Any]) -> Settings:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in keywords.items():
        if name not in _PLACES:
            raise ConfigError(f"Trainer has no setting `{name}`.{nearest(name, _PLACES)}")
        section, key = _PLACES[name]
        sections.setdefault(section, {})[key] = value
    names = {place: name for name, place in _PLACES.items()}
    return validate(Settings, sections, lambda place: names.get(place[:2], ""))  # type: ignore[arg-type]
