"""The commands that act on a checkpoint, or on the service through it."""

from __future__ import annotations

import time
from pathlib import Path

from streamfit.cli.session import folders
from streamfit.cli.terminal import harmless
from streamfit.config.job import load_job
from streamfit.engine.publisher import publish_restored
from streamfit.protocol.errors import ConfigError, StreamfitError
from streamfit.serving.export import export_model
from streamfit.serving.versions import Versions
from streamfit.store import repairs, signals
from streamfit.store.reader import Store
from streamfit.tfos.alias import write_alias
from streamfit_connectors.filesystems.locations import split_location

_STOP_SECONDS = 60


def export(file: Path, out: str) -> None:
    job = load_job(file)
    builder = job.code(job.builder, "model.builder")
    parent, name = split_location(out)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        commit = export_model(store, builder, job.settings, open_folder(parent), name)
    print(f"Exported commit {commit} to {harmless(out)}")


def stop(file: Path) -> None:
    job = load_job(file)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        if (epoch := signals.unended_epoch(store)) is None:
            print("The service is not running.")
            return
        signals.request_stop(store, epoch)
        deadline = time.monotonic() + _STOP_SECONDS
        while signals.unended_epoch(store) == epoch:
            if time.monotonic() > deadline:
                raise StreamfitError(
                    f"No driver answered within {_STOP_SECONDS} s, so it has probably crashed or is frozen. "
                    "The request stands for that run, and will not affect the next."
                )
            time.sleep(0.2)
        print(f"Stopped at commit {store.head().sequence}.")


def rollback(file: Path, sequence: int) -> None:
    job = load_job(file)
    with folders(job) as open_folder:
        store = Store(open_folder(job.settings.checkpoint.path))
        before = store.head()
        after = repairs.roll_back(store, job.settings.checkpoint, sequence)
        undone = before.rows.trained - after.rows.trained
        moved = f"{abs(undone):,} rows now count as {'skipped' if undone >= 0 else 'trained again'}"
        print(f"Commit {after.sequence} has the model of commit {sequence}; {moved}.", flush=True)
        if publish := job.settings.publish:
            versions = Versions(open_folder(publish.path))
            builder = job.code(job.builder, "model.builder")
            version = publish_restored(versions, store, after, builder, job.settings)
            print(f"Published it as version {version}.")


def adopt(file: Path) -> None:
    job = load_job(file)
    with folders(job) as open_folder:
        manifest = repairs.adopt(Store(open_folder(job.settings.checkpoint.path)), job.settings.checkpoint)
    print(
        f"Commit {manifest.sequence} keeps the model. The next run reads its source as a new job would, so "
        "anything there that was trained before is trained again."
    )


def tfspark_zip(out: Path) -> None:
    if out.suffix != ".zip":
        raise ConfigError(f"{out} must end in .zip, or Spark would not put it on Python's path.")
    try:
        write_alias(out)
    except OSError as error:
        raise ConfigError(f"{out} cannot be written: {error.strerror}.") from None
    print(f"Wrote {harmless(str(out))}. Pass it to spark-submit's --py-files, or put it on PYTHONPATH.")
