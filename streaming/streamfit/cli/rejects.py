"""`streamfit rejects`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from streamfit.cli.session import folders
from streamfit.cli.terminal import harmless, show_messages
from streamfit.config.job import load_job
from streamfit.protocol.errors import ConfigError
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store
from streamfit.store.rejects import StoredReject, committed_files, read_rejects
from streamfit_connectors.records.contract import Cause

_SHOWN_PER_CAUSE = 20
_HELD_BACK = "spike"
"""The cause of a batch that the spike guard held back. Its rows count as skipped, so no manifest has its total."""


@dataclass(frozen=True)
class Selection:
    """Which rejects to list. An option that is left out selects all."""

    causes: Sequence[str] = ()
    commit: int | None = None
    since: int = 0
    origin: str = ""

    def has_commit(self, sequence: int) -> bool:
        return sequence >= self.since and self.commit in (None, sequence)

    def has_cause(self, cause: str) -> bool:
        return not self.causes or cause in self.causes


@dataclass
class _Group:
    """The selected examples of one cause."""

    found: int = 0
    examples: list[tuple[int, StoredReject]] = field(default_factory=list)
    """The first of them, each with its commit."""


def list_rejects(file: Path, selection: Selection, limit: int | None, as_json: bool) -> None:
    job = load_job(file)
    show_messages(verbose=False)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        head = store.head()
        known = sorted({*map(str, Cause), _HELD_BACK, *head.causes})
        if unknown := [cause for cause in selection.causes if cause not in known]:
            raise ConfigError(f"There is no cause {unknown[0]!r}. These are: {', '.join(known)}.")
        groups = _collect(store, head, selection, _SHOWN_PER_CAUSE if limit is None and not as_json else limit)
    totals = {cause: count for cause, count in head.causes.items() if selection.has_cause(cause)}
    if as_json:
        rejects = [{"commit": commit, **each.model_dump()} for one in groups.values() for commit, each in one.examples]
        rejects.sort(key=lambda each: -each["commit"])
        print(json.dumps({"commit": head.sequence or None, "causes": totals, "rejects": rejects}, indent=2))
    elif not head.sequence:
        print(f"Nothing has been committed under {harmless(store.root.uri)} yet.")
    elif not totals and not groups:
        print(f"No record has been rejected{' for that cause' if selection.causes else ''}.")
    else:
        for cause in sorted({*totals, *groups}, key=lambda cause: (-totals.get(cause, 0), cause)):
            _print_group(cause, totals.get(cause), groups.get(cause, _Group()))
        if of_labels := sum(each.count("rejected") for each in head.join.labels.values()) if head.join else 0:
            print(f"The totals are of events. {of_labels:,} labels have been rejected too, and are among the examples.")


def _collect(store: Store, head: Manifest, selection: Selection, limit: int | None) -> dict[str, _Group]:
    """Groups the selected rejects by cause, newest commit first."""
    groups: dict[str, _Group] = defaultdict(_Group)
    for commit, file in reversed(committed_files(store, head).items()):
        for reject in read_rejects(store, file) if selection.has_commit(commit) else ():
            if selection.has_cause(reject.cause) and selection.origin in reject.origin:
                group = groups[reject.cause]
                group.found += 1
                if limit is None or group.found <= limit:
                    group.examples.append((commit, reject))
    return groups


def _print_group(cause: str, total: int | None, group: _Group) -> None:
    print(
        f"{_one_line(cause)}: " + ("batches that were held back" if cause == _HELD_BACK else f"{total or 0:,} in all")
    )
    for commit, reject in group.examples:
        alike = f" ({reject.count:,} records)" if reject.count > 1 else ""
        print(f"  commit {commit}, {_one_line(reject.origin)}: {_one_line(reject.reason)}{alike}")
        if reject.record:
            print(f"    {_one_line(reject.record)}")
    if more := group.found - len(group.examples):
        print(f"  and {more:,} more, which a higher --limit shows")
    elif not group.found:
        print("  no kept example matches")


def _one_line(text: str) -> str:
    """Escapes line breaks too, so that a record cannot pass for further lines of the listing."""
    return harmless(text).replace("\n", "\\n")
