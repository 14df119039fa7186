"""How long training pauses when one of two nodes is killed in a stream that never runs dry."""

import logging
import statistics
import time
from pathlib import Path

from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import spread
from benchmarks.pages import Result, table
from benchmarks.sides import drop
from tests import models
from tests.integration.harness import node_processes
from tests.services import fashion

ROWS = 1000


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    pixels, labels = fashion.load("t10k")
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels[:ROWS], labels[:ROWS])))
    (drops := folder / "drops").mkdir()
    drop([file] * 10 * (rounds + 1), drops)
    logging.getLogger("streamfit").setLevel(logging.ERROR)
    settings = {"label": "label", "workers": 2, "batch_size": 64, "metrics_port": 0}
    pauses = []
    with streamfit.Trainer(spark, models.fashion, checkpoint=folder / "checkpoint", **settings) as trainer:

        def await_commit() -> None:
            before = trainer.status()["commit"]
            while trainer.status()["commit"] == before:
                trainer.await_termination(timeout=0.01)

        source = {"path": drops, "columns": ["label", "pixels[784]"], "max_files_per_batch": 1}
        trainer.attach(source=source, trigger="50ms")
        await_commit()
        for number in range(rounds):
            await_commit()
            _, program = node_processes(trainer)[number % 2]
            program.kill()
            killed = time.perf_counter()
            # A commit that was under way may still land, so only one from the new nodes counts.
            while trainer._state.retries["cluster"] <= number or trainer._state.reported_phase == "recovering":
                trainer.await_termination(timeout=0.01)
            await_commit()
            pauses.append(time.perf_counter() - killed)
    rows = [["From a node's death to the next commit", spread(pauses, 1)]]
    return Result([table(["With 2 workers", "Seconds"], rows)], f"{statistics.median(pauses):.1f} s")
