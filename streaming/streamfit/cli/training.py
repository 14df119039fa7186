"""`streamfit train`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamfit.cli.session import spark_session, training_conf
from streamfit.cli.terminal import progress, show_messages, spell_scores
from streamfit.config.job import Job, load_job
from streamfit.driver.halt import Halt
from streamfit.trainer import Trainer


def run_job(file: Path, until_idle: bool, verbose: bool) -> None:
    job = load_job(file)
    with running(job, until_idle, verbose) as trainer:
        trainer.await_termination()
    head = trainer._state.head
    scores = f" Overall: {spell_scores(head.overall_scores)}" if head.overall_scores else ""
    print(f"Stopped at commit {head.sequence}, with {head.rows.trained:,} rows trained.{scores}")


@contextmanager
def running(job: Job, until_idle: bool, verbose: bool) -> Iterator[Trainer]:
    builder = job.code(job.builder, "model.builder")
    if isinstance(job.source.transform, str):
        job.code(job.source.transform, "source.transform")  # a wrong path is refused before Spark starts
    show_messages(verbose)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with spark_session(training_conf(job), verbose) as spark:
        trainer = Trainer._of_job(spark, builder, job.settings)
        _stop_on_signals(trainer._service.halt)  # after Spark has installed its own handler
        with progress(trainer._state), trainer:
            trainer._attach(None, job.source, until_idle, job.file.parent)
            yield trainer


def _stop_on_signals(halt: Halt) -> None:
    """The first signal lets the batch in hand commit, and a second gives it up."""

    def handle(*_: object) -> None:
        (halt.forced if halt.asked.is_set() else halt.asked).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
