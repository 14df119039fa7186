"""Turns pydantic's findings into messages that name the key and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from streamfit.protocol.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str, ...]
_PLAINER = {
    "a valid tuple": "a list",
    "a valid dictionary": "a table",
    "a valid integer": "a whole number",
    "a valid boolean": "true or false",
    "a valid ": "a ",
    "String should have at least 1 character": "should not be empty",
    "Value should have at least 1 item after validation, not 0": "should not be empty",
    "Tuple should have at least 1 item after validation, not 0": "should not be empty",
}


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest name, or nothing."""
    close = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1, cutoff=0.55)
    return f" Did you mean `{close[0]}`?" if close else ""


def validate(
    model: type[Model],
    data: Mapping[str, Any],
    spell: Callable[[Place], str] = ".".join,
    homes: Mapping[str, str] | None = None,
) -> Model:
    """`spell` names a key as the user wrote it. `homes` says where a key belongs that is out of its place."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        findings: dict[Place, list[str]] = {}
        for finding in error.errors():
            place, message = _explain(model, data, finding, homes or {})
            findings.setdefault(place, []).append(message)
        lines = (
            f"{spell(place) + ': ' if spell(place) else ''}{_either(messages)}" for place, messages in findings.items()
        )
        raise ConfigError(
            "\n".join(line if line[-1] in ".?" else f"{line}." for line in dict.fromkeys(lines))
        ) from None


def _either(messages: list[str]) -> str:
    """A finding about one entry shows that the value has the right form, so the other forms are beside the point."""
    if entries := [message for message in messages if message.startswith("entry ")]:
        return entries[0]
    if "should not be empty" in messages:
        return "should not be empty"
    return ", or ".join(dict.fromkeys(messages)).replace(", or should be ", " or ")


def _explain(section: Any, value: Any, finding: Any, homes: Mapping[str, str]) -> tuple[Place, str]:
    """The place stops at the key, where pydantic goes on into the members of a union."""
    steps = list(finding["loc"])
    place: list[str] = []
    while steps and section:
        place.append(key := str(steps.pop(0)))
        if finding["type"] == "extra_forbidden" and key not in section.model_fields:
            known = list(section.model_fields)
            hint = f" It belongs in {homes[key]}." if key in homes else nearest(key, known)
            return tuple(place), "unknown key." + (hint or f" The keys are {', '.join(known)}.")
        section = _subsection(section, key)
        value = value.get(key) if isinstance(value, Mapping) else None
    if finding["type"] == "missing":
        return tuple(place), "is required"
    if finding["type"] in ("model_type", "dict_type") and not steps:
        return tuple(place), "should be a table"
    message = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
    for jargon, plain in _PLAINER.items():
        message = message.replace(jargon, plain)
    return tuple(place), _entry(value, steps) + message + _advice(finding)


def _entry(value: Any, steps: list[Any]) -> str:
    for step in steps:
        if isinstance(value, list | tuple) and isinstance(step, int):
            return f"entry {step + 1} "
        if isinstance(value, Mapping) and step in value:
            return f"entry {step!r} "
    return ""


def _advice(finding: Any) -> str:
    """Only a string in a number's place is remarked on. No value is shown, as it may be a secret."""
    text = finding["input"].strip().lower() if isinstance(finding["input"], str) else ""
    quoted = {"int_type": text.isdecimal(), "float_type": text.replace(".", "", 1).isdecimal()}
    quoted["bool_type"] = text in ("true", "false")
    return ", written without quotes" if quoted.get(finding["type"]) else ""


def _subsection(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    kind = section.model_fields[key].annotation if key in section.model_fields else None
    kinds = (kind, *get_args(kind))  # a section may be optional
    return next((each for each in kinds if isinstance(each, type) and issubclass(each, BaseModel)), None)
