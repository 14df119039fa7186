"""Reads the options of `init` that hold names and values."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from typing import Any

from streamfit.protocol.errors import ConfigError


def types_of(options: Sequence[str]) -> dict[str, str]:
    """A column's name may hold "=" itself."""
    pairs = [each.rpartition("=") for each in options]
    if wrong := [kind for name, _, kind in pairs if not name]:
        raise ConfigError(f"--type takes a column and a kind, as in user=id, not {wrong[0]!r}.")
    return {name.strip(): kind.strip() for name, _, kind in pairs}


def source_keys(options: Sequence[str], columns: str | None) -> dict[str, Any]:
    """Each option is a key, perhaps dotted, and a value in TOML. Text needs no quotes."""
    keys: dict[str, Any] = {"columns": [each.strip() for each in columns.split(",")]} if columns else {}
    for key, equals, text in (each.partition("=") for each in options):
        if not equals:
            raise ConfigError("--source takes a key of [source] and its value, as in encoding=windows-1252.")
        table, (*parents, last) = keys, key.strip().split(".", 1)
        for parent in parents:
            table = table.setdefault(parent, {})
        try:
            table[last] = tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            table[last] = text.replace("\\t", "\t")
    return keys
