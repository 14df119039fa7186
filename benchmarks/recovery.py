"""How long training pauses when one of two nodes is killed in a stream that never runs dry, against a cold start."""

import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import judged, spread
from benchmarks.pages import Result, table
from benchmarks.sides import drop
from tests import models
from tests.integration.harness import node_processes
from tests.services import fashion

ROWS = 1000
AIM = 0.5


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    pixels, labels = fashion.load("t10k")
    (file := folder / "rows.csv").write_text("".join(fashion.csv_lines(pixels[:ROWS], labels[:ROWS])))
    (drops := folder / "drops").mkdir()
    drop([file] * 20 * (rounds + 1), drops)
    logging.getLogger("streamfit").setLevel(logging.ERROR)
    settings = {"label": "label", "workers": 2, "batch_size": 64, "metrics_port": 0}
    pauses, cold_starts, launches = [], [], []
    with streamfit.Trainer(spark, models.fashion, checkpoint=folder / "checkpoint", **settings) as trainer:

        def wait_for(condition: Callable[[], bool]) -> float:
            while not condition():
                trainer.await_termination(timeout=0.01)
            return time.perf_counter()

        def await_commit() -> float:
            before = state.head.sequence
            return wait_for(lambda: state.head.sequence > before)

        def kill(process: psutil.Process) -> tuple[float, float, float, float]:
            """Returns when it was killed, the restart began, the new nodes held the model, and they had committed."""
            await_commit()
            retries, killed = state.retries["cluster"], time.perf_counter()
            process.kill()
            began = wait_for(lambda: state.retries["cluster"] > retries)
            restored = wait_for(lambda: state.reported_phase != "recovering")  # an earlier commit does not count
            return killed, began, restored, await_commit()

        source = {"path": drops, "columns": ["label", "pixels[784]"], "max_files_per_batch": 1}
        trainer.attach(source=source, trigger="50ms")
        state = trainer._state
        await_commit()
        for number in range(rounds):
            killed, _, _, committed = kill(node_processes(trainer)[number % 2][1])
            pauses.append(committed - killed)
            _, began, restored, committed = kill(node_processes(trainer)[number % 2][0])  # a supervisor
            cold_starts.append(committed - began)
            launches.append(restored - began)
    share = statistics.median(pauses) / statistics.median(cold_starts)
    rows = [
        ["From a node's death to the next commit", spread(pauses, 1), f"{share:.2f}", judged(share, AIM, at_most=True)],
        ["A cold start: from the launch of new nodes to their first commit", spread(cold_starts, 1), "", ""],
        ["Of that, until they hold the model", spread(launches, 1), "", ""],
    ]
    header = ["With 2 workers", "Seconds", "Share of a cold start", "Aim"]
    return Result([table(header, rows)], f"{statistics.median(pauses):.1f} s")
