"""Keeps the challengers' accounts: which there are, what each has learned, and when one is retired."""

from __future__ import annotations

from streamfit.config.lineup import Lineup, section_of
from streamfit.protocol.errors import ConfigError
from streamfit.protocol.training import BASE
from streamfit.store.changes import Change
from streamfit.store.manifest import Challenger, Manifest


def reconciled(head: Manifest, lineup: Lineup) -> Manifest:
    """The account without the models that have left the job. A retired one that has been edited counts as new."""
    challengers = {
        name: each
        for name, each in head.challengers.items()
        if name in lineup and not (each.retired and each.definition != lineup[name].definition)
    }
    if head.name in lineup:
        return (
            head if len(challengers) == len(head.challengers) else head.model_copy(update={"challengers": challengers})
        )
    former = challengers.pop(BASE, None)
    if former and former.definition == lineup[BASE].definition != head.definition:
        raise ConfigError(
            f"The champion is {head.name}, and [{section_of(head.name)}] has gone. Copy its keys into [model], which "
            f"then takes its place. To drop it instead, run `streamfit promote JOB {BASE}` first."
        )
    return head.model_copy(update={"name": BASE, "challengers": challengers})


def with_retired(manifest: Manifest, reasons: dict[str, str], lineup: Lineup) -> tuple[Manifest, list[Change]]:
    """Retires those of these challengers that are not yet, and lets their parts go."""
    changes = []
    for name, reason in reasons.items():
        before = manifest.challengers.get(name) or Challenger(name=name)
        if not before.retired and name != manifest.name:
            gone: dict[str, object] = {"model": None, "parts": {}, "comparison": None, "id_tables": {}}
            manifest = manifest.with_account(name, retired=reason, definition=lineup[name].definition, **gone)
            changes.append(Change(kind="retirement", summary=f"{name}: {reason}"))
    return manifest, changes


def promoted(manifest: Manifest, name: str, why: str = "") -> tuple[Manifest, Change]:
    return manifest.with_champion(name), Change(kind="promotion", summary=f"{name} replaces {manifest.name}{why}")
