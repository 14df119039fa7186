"""The commands that only read a checkpoint."""

from __future__ import annotations

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

from streamfit.cli.session import folders
from streamfit.cli.standings import aligned, counted, label_lines, model_table, spell_catch_up, spell_rows
from streamfit.cli.terminal import harmless, spell_scores
from streamfit.config.job import load_job
from streamfit.store.manifest import Manifest
from streamfit.store.reader import Store


def status(file: Path, as_json: bool) -> None:
    job = load_job(file)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        head = store.head()
    if as_json:
        print(json.dumps(head.status(), indent=2))
        return
    if not head.sequence:
        _say_empty(store)
        return
    lines = {
        "checkpoint": harmless(store.root.uri),
        "commit": f"{head.sequence} at {_spell_time(head)} (format version {head.format_version})",
        "catching up": spell_catch_up(head),
        "batches": f"{head.batches:,}",
        "steps": f"{head.steps:,}",
        "rows": f"{head.rows.read:,} read = " + " + ".join(spell_rows(head)),
        "labels": harmless("\n".join(label_lines(head))),
        "rejected": ", ".join(f"{count:,} {cause}" for cause, count in head.causes.items()),
        "last batch": spell_scores(head.scores),
        "recent": spell_scores(head.recent_scores),
        "overall": spell_scores(head.overall_scores),
        "held back": head.held_batches and f"{head.held_batches:,} batches",
        "one class": head.one_class_batches and counted(head.one_class_batches, "batch", "batches"),
        "drift": head.drift.alarms and counted(head.drift.alarms, "alarm", "alarms"),
        "weights": head.parts and f"sha256 {head.weights_sha256}",
        "excluded": harmless(", ".join(each.text for each in head.exclusions)),
        "models": harmless("\n".join(model_table(head))),
        "changes": harmless(
            "\n".join(f"commit {each.commit}, {each.kind}: {each.summary}" for each in head.changes[-5:])
        ),
    }
    for name, text in lines.items():
        if text:
            print(f"{name:<11} {text}".replace("\n", "\n" + " " * 12))


def history(file: Path, as_json: bool) -> None:
    job = load_job(file)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        listed, commits = store.sequences(), store.history()
        # A commit that a running service has cleared away meanwhile is in only one of the two listings.
        for sequence in sorted(set(listed).intersection(store.sequences()) - {each.sequence for each in commits}):
            print(f"warning: commit {sequence} is damaged, and is left out.", file=sys.stderr)
    if as_json:
        print(json.dumps([each.history_entry() for each in commits], indent=2))
        return
    if not listed:
        _say_empty(store)
        return
    table = [("commit", "time", "kind", "rows trained", "score", "source range")]
    table += [
        (
            str(each.sequence),
            _spell_time(each),
            each.kind,
            f"{each.rows.trained:,}",
            spell_scores(each.scores),
            harmless(_spell_content(each)),
        )
        for each in commits
    ]
    print("\n".join(aligned(table)))


def _spell_content(commit: Manifest) -> str:
    own = [each for each in commit.changes if each.commit == commit.sequence]
    notes = [each.summary if each.kind == commit.kind else f"{each.kind}: {each.summary}" for each in own]
    return "; ".join([commit.position.spelled(most_files=3 if commit.kind == "batch" else 0), *notes])


def _say_empty(store: Store) -> None:
    print(f"Nothing has been committed under {harmless(store.root.uri)} yet.")


def _spell_time(manifest: Manifest) -> str:
    return datetime.fromtimestamp(manifest.time, UTC).strftime("%Y-%m-%d %H:%M:%SZ")
