"""The real command, each run with a JVM of its own."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.integration.harness import (
    REPOSITORY,
    Job,
    Run,
    drop,
    id_csv,
    nodes_among,
    scrape,
    store_at,
    tallies,
)
from tests.support import are_gone, of_living, wait_until

OWN_PROGRAM = """
import os

import streamfit
from model import build
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
with streamfit.Trainer(spark, build, label="y", checkpoint="checkpoint", metrics_port=0, xla=False) as trainer:
    trainer.attach(source={"path": os.path.abspath("drops")})
    trainer.await_termination()
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "model.py").write_text(
        f"from tests import models\n\ndef build():\n    return models.gated_tally({str(tmp_path)!r})\n"
    )
    with Job(tmp_path, "model.py:build") as made:
        yield made


def has_read(job, rows):
    return lambda: store_at(job.checkpoint).head().rows.read >= rows


def hold_in_mid_batch(job, run, name, ids):
    for stale in job.folder.glob("waiting-*"):
        stale.unlink()
    (job.folder / "hold").touch()
    drop(job.drops, name, id_csv(ids))
    run.wait_for(lambda: list(job.folder.glob("waiting-*")))


@pytest.mark.long
def test_a_run_can_be_read_exported_and_stopped_from_outside(tmp_path):
    import keras

    with Job(tmp_path) as job:
        assert job.status()["commit"] is None
        drop(job.drops, "a.csv", id_csv(range(40)) + "oops,0\n")
        run = job.start()
        run.wait_for(has_read(job, 41))
        assert scrape(run.metrics_url)["streamfit_rows_total{trained}"] == 40
        running = job.status()
        job.run("export", "running.keras")
        family = run.family()
        assert len(nodes_among(family)) == 3  # a supervisor, a template and a program

        assert "Stopped at commit 1" in job.run("stop")

        lines = run.finish().splitlines()
        assert [line.split()[0] for line in lines] == ["Metrics:", "batch", "Stopped"]  # and none of Spark's noise
        assert re.match(r"batch 1: 40 trained, 1 rejected .* rows/s  loss .*a\.csv, line 42", lines[1])
        wait_until(lambda: are_gone(family))
        assert job.status() == running
        assert running["rows"] == {"read": 41, "trained": 40, "rejected": 1, "skipped": 0, "waiting": 0}
        assert [each["commit"] for each in json.loads(job.run("history", "--json"))] == [1]

        # The stop was for that run alone.
        drop(job.drops, "b.csv", id_csv(range(40, 50)))
        job.change(cluster={"feed_timeout": "2s"})
        assert "feed_timeout" in job.run("train", expect=3)
        assert tallies(job.checkpoint) == Counter(range(50))

    exported = keras.saving.load_model(tmp_path / "running.keras", compile=False)
    np.testing.assert_array_equal(exported({"id": np.array([39, 40])}), [[-1], [0]])


def test_kill_9_and_sigterm_in_mid_batch_lose_nothing_and_leave_nothing(job, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = {"TMPDIR": str(scratch), "JAVA_TOOL_OPTIONS": f"-Djava.io.tmpdir={scratch}"}
    job.change(cluster={"workers": 2})
    run = job.start(environment=environment)
    hold_in_mid_batch(job, run, "a.csv", range(100))
    family = run.family()

    run.process.kill()

    wait_until(lambda: are_gone(family), timeout=60)
    assert list(scratch.iterdir()) == []

    run = job.start(environment=environment)
    hold_in_mid_batch(job, run, "b.csv", range(100, 150))  # held in the replay of a.csv
    family = run.family()
    run.process.terminate()
    (job.folder / "hold").unlink()

    assert "Stopped at commit 1" in run.finish()
    wait_until(lambda: are_gone(family))
    assert list(scratch.iterdir()) == []
    assert tallies(job.checkpoint) == Counter(range(100))


@pytest.mark.long
def test_a_driver_that_wakes_after_another_has_taken_over_exits_4(job):
    job.change(checkpoint={"keep": 1}, source={"max_files_per_batch": 1})
    first = job.start()
    hold_in_mid_batch(job, first, "0.csv", range(10))
    first.process.send_signal(signal.SIGSTOP)
    (job.folder / "hold").unlink()
    for number in range(1, 8):
        drop(job.drops, f"{number}.csv", id_csv(range(10 * number, 10 * number + 10)))
    job.run("train", "--until-idle")
    before = job.status()

    first.process.send_signal(signal.SIGCONT)

    assert "nother driver" in first.finish(expect=4)
    assert job.status() == before
    assert tallies(job.checkpoint) == Counter(range(80))


@pytest.mark.long
def test_under_spark_submit_sigterm_to_the_jvm_ends_everything_and_loses_nothing(job):
    run = job.submit()
    hold_in_mid_batch(job, run, "a.csv", range(100))
    family = run.family()
    assert len(nodes_among(family)) == 3

    run.process.terminate()

    wait_until(lambda: are_gone(family), timeout=90)
    (job.folder / "hold").unlink()
    run = job.submit(OWN_PROGRAM)
    run.wait_for(has_read(job, 100))
    job.run("stop")
    run.finish()
    assert tallies(job.checkpoint) == Counter(range(100))


@pytest.mark.long
def test_a_dstream_job_recovers_through_sparks_checkpoint_and_repeats_nothing(tmp_path):
    with Job(tmp_path, source={"kind": "dstream", "trigger": "500ms"}) as job:
        run = job.start()
        run.wait_for(lambda: list(job.checkpoint.glob("spark/dstream-0/checkpoint-*")))
        drop(job.drops, "a.csv", id_csv(range(30)))
        run.wait_for(has_read(job, 30))
        family = run.family()
        run.process.kill()
        wait_until(lambda: are_gone(family))
        drop(job.drops, "while down.csv", id_csv(range(30, 50)))

        job.run("train", "--until-idle")

        assert tallies(job.checkpoint) == Counter(range(50))


@pytest.mark.long
def test_a_terminal_gets_a_live_view_and_ctrl_c_stops_cleanly(tmp_path):
    shown = bytearray()

    def watch(terminal):
        with suppress(OSError):  # its other end has closed
            while chunk := os.read(terminal, 1 << 16):
                shown.extend(chunk)

    with Job(tmp_path) as job:
        drop(job.drops, "a\x1b[31m[bold].csv", id_csv(range(40)) + "x,0\n")
        ours, theirs = pty.openpty()
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "TERM": "xterm", "COLUMNS": "160"}
        command = [sys.executable, "-m", "streamfit", "train", job.file]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        watcher = threading.Thread(target=watch, args=(ours,))
        watcher.start()
        try:
            wait_until(lambda: b"rows/s" in shown or process.poll() is not None, timeout=150)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, shown.decode()
        finally:
            process.kill()
            watcher.join(30)
            os.close(ours)

    text = shown.decode()
    assert all(word in text for word in ("40 trained", "rows/s", "lag", "score", r"a\x1b[31m[bold].csv"))
    assert "batch 1:" not in text


@pytest.mark.long
def test_unusable_input_exits_2_with_the_columns_in_a_json_log(tmp_path):
    with Job(tmp_path, "tests.tally:build", model={"label": "late"}) as job:
        drop(job.drops, "a.csv", id_csv(range(5)))

        *_, last = map(json.loads, job.run("train", "--until-idle", "--json-logs", expect=2).splitlines())

    assert (last["level"], last["exit_status"]) == ("error", 2)
    assert "wanted late; found id, y" in last["message"]


@pytest.mark.long
def test_the_demo_learns_the_flights_and_leaves_a_template(tmp_path):
    output = Run([sys.executable, "-m", "streamfit", "demo"], tmp_path).finish()

    counts = re.search(r"Trained on (\S+) flights; (\S+) did not land in time, and (\S+) still wait", output).groups()
    assert sum(int(each.replace(",", "")) for each in counts) == 336_776
    auc, calibration = map(float, re.search(r"AUC at departure: (\S+), with calibration (\S+)", output).groups())
    assert 0.65 < auc < 0.75  # it would be higher if a flight's neighbours were learned before they had landed
    assert calibration == pytest.approx(1, abs=0.1)
    assert {"job.toml", "model.py", "late.keras"} <= {each.name for each in (tmp_path / "streamfit-demo").iterdir()}


@pytest.mark.long
def test_a_frozen_jvm_ends_the_run_instead_of_hanging_it(tmp_path):
    with Job(tmp_path, cluster={"stall_timeout": "2s"}) as job:
        run = job.start()
        run.wait_for(lambda: list(job.checkpoint.glob("spark/0/metadata")))
        run.wait_for(lambda: "streamfit_feed_lag_files" in scrape(run.metrics_url))
        family = run.family()

        next(each for each, name in of_living(family, psutil.Process.name).items() if name == "java").suspend()

        assert "Spark's JVM has not answered for 2s (`stall_timeout`)" in run.finish(expect=1)
        wait_until(lambda: are_gone(family))
