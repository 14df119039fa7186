"""`streamfit predict`."""

from __future__ import annotations

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamfit.checkpoints.store import Store
from streamfit.cli.session import spark_conf, spark_session
from streamfit.cli.terminal import harmless, show_messages
from streamfit.config.job import Job, load_job
from streamfit.driver.exporting import export_model
from streamfit.driver.feeds.choice import Attachment
from streamfit.driver.feeds.drops import files_at
from streamfit.driver.jobs import cancellable
from streamfit.errors import CheckpointError, ConfigError
from streamfit.scoring.bundle import ModelPath
from streamfit.scoring.files import read_files
from streamfit.scoring.frames import predict
from streamfit.tasks.frames import ORIGIN, quoted
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.filesystems.locations import open_folder, split_location

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_REJECTS_SHOWN = 20


def predict_files(
    file: Path, source: str, out: str, model: str | None, form: str, keep: list[str], verbose: bool
) -> None:
    job = load_job(file)
    show_messages(verbose)
    source, out = ("".join(split_location(each)) for each in (source, out))
    with spark_session(spark_conf(job), verbose) as spark, ExitStack() as stack:
        try:
            if open_folder(out, spark.sparkContext).info("") is not None:
                raise ConfigError(f"{out} exists. Predictions need a new directory.")
            folder, names = files_at(spark, source, "The input")
            path = ModelPath(model or _own_model(job, spark, stack), spark.sparkContext)
            decoding = Attachment(None, job.loaded_source(), False, False).decoding
            frames, rejects = read_files(spark, folder, names, decoding, path.latest().card.get("decoded_fields"))
        except OSError as error:
            raise CheckpointError(str(error)) from None
        with cancellable(spark.sparkContext, "score the files", lambda: False):
            for frame in frames:
                scored = _with_origin(predict(frame, path.pinned(), keep=[ORIGIN] * (ORIGIN in frame.columns) + keep))
                scored.write.mode("append").options(ignoreNullFields=False).format(form).save(out)
        print(f"Wrote the predictions to {harmless(out)}")
        _report(rejects.value)


def _own_model(job: Job, spark: SparkSession, stack: ExitStack) -> str:
    if job.settings.publish:
        return job.settings.publish.path
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamfit-predict-")))
    store = Store(open_folder(job.settings.checkpoint.path, spark.sparkContext))
    export_model(store, job.code(job.builder, "model.builder"), job.settings, LocalFolder(scratch), "model")
    return str(scratch / "model")


def _with_origin(scored: DataFrame) -> DataFrame:
    if ORIGIN not in scored.columns:
        return scored
    rest = [quoted(name) for name in scored.columns if name != ORIGIN]
    return scored.selectExpr(f"{ORIGIN}.place as _file", f"{ORIGIN}.position as _record", *rest)


def _report(rejects: dict[str, Any]) -> None:
    found = [(name, each) for name in sorted(rejects) for each in rejects[name]]
    for name, reject in found[:_REJECTS_SHOWN]:
        place = name if reject.position is None else f"{name}, record {reject.position + 1}"
        print(f"warning: {harmless(f'{place}: {reject.reason}')}", file=sys.stderr)
    if found:
        print(
            f"warning: {sum(each.count for _, each in found):,} records could not be read, and have no row.",
            file=sys.stderr,
        )
