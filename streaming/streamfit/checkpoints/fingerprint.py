"""Compares the model that the builder makes now with the one that was saved."""

from __future__ import annotations

from itertools import zip_longest

from streamfit.errors import ConfigError

Fingerprint = dict[str, list[list[str]]]
_SHOWN = 5


def differences(saved: Fingerprint, built: Fingerprint) -> str:
    """An indented line for each, or nothing."""
    lines = [
        f"{group}, {(new or old)[0]}: was {old[1] if old else 'absent'}, is now {new[1] if new else 'absent'}"
        for group in saved
        for old, new in zip_longest(saved[group], built.get(group, []), fillvalue=list[str]())
        if old[1:] != new[1:]
    ]
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN], *more))


def require_same_model(saved: Fingerprint, built: Fingerprint) -> None:
    if listed := differences(saved, built):
        raise ConfigError(
            f"The builder's model differs from the one in the checkpoint:{listed}\n"
            "Undo the change, or train the new model under a new checkpoint path."
        )
