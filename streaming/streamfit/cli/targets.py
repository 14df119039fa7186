"""`streamfit targets`: tells Prometheus where each job's driver is now."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from streamfit.cli.session import folders
from streamfit.cli.terminal import harmless
from streamfit.config.job import load_job
from streamfit.protocol.errors import ConfigError
from streamfit.store import signals
from streamfit.store.reader import Store

_LOOK_SECONDS = 10


def targets(files: Sequence[Path], out: Path | None, watch: bool) -> None:
    """Writes each driver's address. One that has ended keeps its last, so that Prometheus sees it to be down."""
    if watch and not out:
        raise ConfigError("--watch needs --out.")
    jobs = [load_job(file) for file in files]
    names = [job.file.parent.name if job.file.stem == "job" else job.file.stem for job in jobs]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"Two jobs would have the label job={min(twice)!r}. Rename a job file.")
    addresses: dict[str, str] = {}
    with folders(jobs[0]) as open_folder:
        stores = [Store(open_folder(job.settings.checkpoint.path)) for job in jobs]
        while True:
            for name, store in zip(names, stores, strict=True):
                try:
                    addresses |= {name: address} if (address := signals.announced_address(store)) else {}
                except OSError as error:
                    if not watch:
                        raise
                    print(f"warning: {harmless(str(error))}", file=sys.stderr, flush=True)
            groups = [
                {"targets": [each], "labels": {"job": name, "app": "streamfit"}} for name, each in addresses.items()
            ]
            _write(json.dumps(groups, indent=2) + "\n", out)
            if not watch:
                return
            time.sleep(_LOOK_SECONDS)


def _write(text: str, out: Path | None) -> None:
    if out is None:
        print(text, end="")
    elif not out.exists() or out.read_text() != text:
        (partial := out.with_name(f".{out.name}.partial")).write_text(text)
        partial.replace(out)
