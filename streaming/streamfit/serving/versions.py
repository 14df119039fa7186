"""A directory of numbered SavedModels, as TensorFlow Serving reads it. It is the only record of what is published."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from streamfit.protocol.disks import PUBLISH
from streamfit.store.manifest import Manifest
from streamfit_connectors.filesystems.contract import Folder

CARD = "assets.extra/streamfit.json"
"""In each SavedModel: where it came from, and which columns it reads."""
_TRANSFORMED = (
    "This model was trained on what the transform `{}` gave, and does not hold that function. Requests must carry its "
    "results, and not the source's values."
)
_UNFINISHED = re.compile(r"\.[0-9a-f]{32}\.partial|\.[0-9]+\.retired")


def card_of(head: Manifest) -> dict[str, Any]:
    warning = {"warning": _TRANSFORMED.format(head.transform)} if head.transform else {}
    return warning | {
        "transform": head.transform,
        "features": head.model and head.model.features,
        "model": head.name,
        "scores_since": head.scores_since,
        "commit": head.sequence,
        "commit_time": head.time,
        "position": head.position.model_dump(),
        "rows_trained": head.rows.trained,
        "recent_scores": head.recent_scores,
        "weights_sha256": head.weights_sha256,
        "last_rollback": head.last_rollback,
        "decoded_fields": head.decoded_fields,
    }


class Versions:
    """Lists, adds and deletes the numbered SavedModels in a folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def names(self) -> dict[int, str]:
        """Each version's folder name, in rising order. Servers take "007" for 7."""
        return dict(sorted((int(name), name) for name in self.folder.names() if re.fullmatch("[0-9]{1,18}", name)))

    def cards(self) -> list[dict[str, Any]]:
        """Each version's card, newest first. A version that something else wrote has only its number."""
        cards = []
        for version, name in reversed(self.names().items()):
            try:
                cards.append(json.loads(self.folder.read(f"{name}/{CARD}")) | {"version": version})
            except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
                cards.append({"version": version})
        return cards

    def next_version(self) -> int:
        return max(self.names(), default=0) + 1

    def add(self, model: Path, version: int) -> None:
        """Publishes a model in one rename, which fails if the number has been taken."""
        with PUBLISH.writing(self.folder.uri):
            self.folder.upload(model, str(version))

    def retire(self, keep: int) -> None:
        """Deletes our own versions but the newest `keep`. Each is hidden first, so that no server finds half of one."""
        ours = [card["version"] for card in self.cards() if "commit" in card]
        for version in ours[keep:]:
            self.folder.rename(self.names()[version], f".{version}.retired")
        for name in filter(_UNFINISHED.fullmatch, self.folder.names()):
            self.folder.delete(name)
