"""Turns pydantic's findings into messages that name the key and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from streamfit.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str, ...]


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest name, or nothing."""
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.55)
    return f" Did you mean `{close[0]}`?" if close else ""


def validate(model: type[Model], data: Mapping[str, Any], spell: Callable[[Place], str] = ".".join) -> Model:
    """`spell` names a key as the user wrote it."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        findings: dict[Place, list[str]] = {}
        for finding in error.errors():
            place, message = _explain(model, finding)
            findings.setdefault(place, []).append(message)
        lines = (
            f"{spell(place) + ': ' if spell(place) else ''}{', or '.join(dict.fromkeys(messages))}"
            for place, messages in findings.items()
        )
        raise ConfigError("\n".join(line if line[-1] in ".?" else f"{line}." for line in lines)) from None


def _explain(root: type[BaseModel], finding: Any) -> tuple[Place, str]:
    """The place stops at the key, where pydantic goes on into the members of a union."""
    section: Any = root
    place: list[str] = []
    for step in map(str, finding["loc"]):
        place.append(step)
        if finding["type"] == "extra_forbidden" and step not in section.model_fields:
            return tuple(place), f"unknown key.{_suggest(step, section, root)}"
        section = _subsection(section, step)
        if section is None:
            break
    if finding["type"] == "missing":
        return tuple(place), "is required"
    if finding["type"] == "model_type":
        return tuple(place), "should be a table"
    message = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return tuple(place), message.replace("a valid tuple", "a list").replace("a valid ", "a ").replace("a int", "an int")


def _subsection(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    kind = section.model_fields[key].annotation if key in section.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _suggest(key: str, section: type[BaseModel], root: type[BaseModel]) -> str:
    for name in root.model_fields:
        if (other := _subsection(root, name)) and key in other.model_fields:
            return f" It belongs in [{name}]."
    return nearest(key, section.model_fields) or f" The keys are {', '.join(section.model_fields)}."
