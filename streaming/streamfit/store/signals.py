"""Lets a command on any host ask a run to stop or to promote. A signal names an epoch, so no later run gets it."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

from streamfit.protocol.disks import CHECKPOINT, DRIVER_SCRATCH
from streamfit.store.fencing import epoch_name, newest_epoch
from streamfit.store.reader import Store

_ADDRESS = "metrics-address"


def unended_epoch(store: Store) -> int | None:
    """Returns the epoch of a run that is going on, or that crashed."""
    newest = newest_epoch(store.root)
    return newest if newest and not has_ended(store, newest) else None


def has_ended(store: Store, epoch: int) -> bool:
    return store.root.info(f"{epoch_name(epoch)}.ended") is not None


def mark_ended(store: Store, epoch: int) -> None:
    with suppress(OSError):  # it is a courtesy, which a crashed run does not leave either
        store.root.create(f"{epoch_name(epoch)}.ended", b"")


def request_stop(store: Store, epoch: int) -> None:
    with suppress(FileExistsError):
        store.root.create(f"{epoch_name(epoch)}.stop", b"")


def stop_is_requested(store: Store, epoch: int) -> bool:
    return store.root.info(f"{epoch_name(epoch)}.stop") is not None


def promotion_request(epoch: int, model: str) -> str:
    """The file that asks for a promotion. The run deletes it when it takes the request up."""
    return f"{epoch_name(epoch)}.promote-{model}"


def take_promotion_requests(store: Store, epoch: int) -> list[str]:
    prefix = promotion_request(epoch, "").removeprefix("epochs/")
    models = [name.removeprefix(prefix) for name in store.root.names("epochs") if name.startswith(prefix)]
    for model in models:
        store.root.delete(promotion_request(epoch, model))
    return models


def announce_address(store: Store, epoch: int, address: str) -> None:
    """Records where the metrics are served. In cluster mode nothing else knows the driver's host."""
    with DRIVER_SCRATCH.writing(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="streamfit-") as scratch:
        (copy := Path(scratch, f"{_ADDRESS}-{epoch}")).write_text(address, "utf-8")
        with CHECKPOINT.writing(store.root.uri):
            store.root.upload(copy, _ADDRESS)


def announced_address(store: Store) -> str | None:
    try:
        return store.root.read(_ADDRESS).decode(errors="replace")
    except FileNotFoundError:
        return None
