"""What an operator asks of a job from outside its run: a rollback, and a promotion."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from streamfit.config.lineup import Lineup
from streamfit.config.settings import Settings
from streamfit.engine.publisher import publish_restored
from streamfit.protocol.errors import ConfigError, StreamfitError
from streamfit.serving.versions import Versions
from streamfit.sources.replays import Rollback, replay
from streamfit.store import repairs, signals
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.contract import Folder

log = logging.getLogger("streamfit")

_ANSWER_SECONDS = 10.0
_POLL_SECONDS = 0.2


def roll_back(
    store: Store, settings: Settings, request: Rollback, source: Any, open_folder: Callable[[str], Folder]
) -> Manifest:
    if request.replay:
        return replay(store, settings.checkpoint, request, source, open_folder)
    if request.exclude or request.forget_exclusions:
        raise ConfigError("Only a replay can leave input out or take it back in. Add `--replay`.")
    return repairs.roll_back(store, settings.checkpoint, request.to)


def publish_rollback(store: Store, head: Manifest, lineup: Lineup, open_folder: Callable[[str], Folder]) -> int | None:
    """Returns the restored model's version, if the job publishes, has caught up, and fits that model."""
    if not (publish := lineup.settings.publish) or head.catch_up or head.kind == "replay":
        return None
    try:
        return publish_restored(Versions(open_folder(publish.path)), store, head, lineup)
    except ConfigError as error:
        log.warning("The restored model will be published when the job next starts, and cannot be now. %s", error)
        return None


def require_promotable(head: Manifest, name: str) -> None:
    head.with_champion(name)
    if head.replay and name != head.name:
        raise ConfigError("A replay is under way. Promote when it has caught up.")


def promote(store: Store, settings: Settings, name: str, in_job: Collection[str]) -> Manifest:
    """Asks the running service to promote a challenger. If none answers, it makes that commit itself."""
    if name not in in_job:
        raise ConfigError(f"The job has no challenger {name!r}. Its models are {', '.join(in_job)}.")
    require_promotable(before := store.head(), name)
    if before.name == name:
        return before
    if (epoch := signals.unended_epoch(store)) and _is_taken_up(store, epoch, name):
        deadline = time.monotonic() + 2 * settings.cluster.stall_timeout
        while signals.unended_epoch(store) == epoch:
            if (head := store.head()).name == name:
                return head
            require_promotable(head, name)
            if time.monotonic() > deadline:
                raise StreamfitError("The driver took the request up, and has not committed it. It may have crashed.")
            time.sleep(_POLL_SECONDS)
    return repairs.promote(store, settings.checkpoint, name)


def _is_taken_up(store: Store, epoch: int, name: str) -> bool:
    request, deadline = signals.promotion_request(epoch, name), time.monotonic() + _ANSWER_SECONDS
    with suppress(FileExistsError):
        store.root.create(request, b"")
    while store.root.info(request) and signals.unended_epoch(store) == epoch and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return store.root.info(request) is None
