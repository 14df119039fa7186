"""A job that the released version began goes on under this one, to the bits of a job that only this one trained.

The release is taken from the clone's history and run as the real command. STREAMFIT_UPGRADE_FROM names another commit.
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.integration.harness import REPOSITORY, Job, committed, drop, store_at
from tests.services import spark_kafka_jars
from tests.support import are_gone, wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

RELEASE = os.environ.get("STREAMFIT_UPGRADE_FROM", "10b4c0f")
BATCHES, ROWS = 6, 40
HELD = 2
"""The batch in which the release is stopped or killed. The next one is waiting by then."""
MODEL = """
import time
from pathlib import Path

import streamfit
from tests import models

FOLDER = Path({folder!r})


def on_step(ids):
    batch = ids[0] // {rows}
    while (FOLDER / f"hold-{{batch}}").exists():
        (FOLDER / f"waiting-{{batch}}").touch()
        time.sleep(0.02)


def build():
    (FOLDER / "code-on-node").write_text(streamfit.__file__)
    return models.tally_and_adam(on_step)
"""


def records(batch):
    """Some items come back in later batches, so their slots matter, and some never do."""
    ids = range(batch * ROWS, (batch + 1) * ROWS)
    return [json.dumps({"id": id_, "item": id_ % 30 if id_ % 3 else 100 * id_, "y": id_ % 7 / 7}) for id_ in ids]


class UpgradedJob(Job):
    """A job that gets the same batches from any kind of source."""

    def __init__(self, folder, kind, kafka=None):
        self.kind, self._kafka = kind, kafka
        source = {"max_files_per_batch": 2} if kind == "files" else {"kind": kind, "trigger": "1s"}
        if kind == "kafka":
            self._topic = kafka.create_topic()
            source = {
                "bootstrap_servers": kafka.address,
                "topics": [self._topic],
                "max_records_per_batch": ROWS,
                "connector_jars": list(map(str, spark_kafka_jars())),
            }
        model = {"batch_size": 16, "deterministic": True, "lazy_adam": True}
        super().__init__(folder, "model.py:build", model=model, source=source | {"format": "json"})
        (folder / "model.py").write_text(MODEL.format(folder=str(folder), rows=ROWS))
        self.spark_checkpoint = self.checkpoint / "spark"

    @property
    def head(self):
        return store_at(self.checkpoint).head()

    @property
    def code_on_node(self):
        return (self.folder / "code-on-node").read_text()

    def feed(self, batch):
        """Makes the whole batch appear at once."""
        lines = records(batch)
        if self.kind == "kafka":
            self._kafka.produce(self._topic, map(str.encode, lines), linger_ms=10_000)
        elif self.kind == "dstream":
            drop(self.drops, f"{batch}.jsonl", "\n".join(lines))
        else:  # the older file has the later name
            (staged := self.folder / "staged").mkdir()
            drop(staged, "b.jsonl", "\n".join(lines[:25]), modified=1000 + 2 * batch)
            drop(staged, "a.jsonl", "\n".join(lines[25:]), modified=1001 + 2 * batch)
            staged.rename(self.drops / str(batch))

    def await_commit(self, run, batch):
        run.wait_for(lambda: self.head.rows.read >= (batch + 1) * ROWS, timeout=300)

    def await_hold(self, run, batch):
        run.wait_for((self.folder / f"waiting-{batch}").exists)

    def let_go(self, *batches):
        for batch in batches:
            (self.folder / f"hold-{batch}").unlink()

    def start_release(self, release):
        """Returns the run once it is in a step of batch HELD."""
        for batch in (HELD, HELD + 1):
            (self.folder / f"hold-{batch}").touch()
        path = os.pathsep.join(map(str, (release / "streaming", release / "connectors", REPOSITORY)))
        run = self.start(environment={"PYTHONPATH": path})
        if self.kind == "dstream":  # it takes no file from before its start
            run.wait_for(lambda: any(self.spark_checkpoint.glob("dstream-0/checkpoint-*")), timeout=300)
        for batch in range(HELD):
            self.feed(batch)
            self.await_commit(run, batch)
        self.feed(HELD)
        self.await_hold(run, HELD)
        self.feed(HELD + 1)

        assert self.code_on_node.startswith(str(release))
        assert self.head.format_version == 2, "the release should have committed a delta"
        assert not (self.checkpoint / "ranges").exists()
        return run

    def go_on(self, through):
        """Trains what is waiting with this version, and then each further batch as it comes."""
        run = self.start()
        self.await_commit(run, HELD + 1)
        for batch in range(HELD + 2, through + 1):
            self.feed(batch)
            self.await_commit(run, batch)
        run.process.terminate()
        assert "Trying again" not in run.finish()
        assert self.code_on_node.startswith(str(REPOSITORY))


def kill(run):
    processes = [psutil.Process(run.process.pid), *run.family()]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: are_gone(processes))


def copy_while_paused(run, folder, copy):
    """A DStream writes its checkpoint all the time."""
    (jvm,) = (each for each in psutil.Process(run.process.pid).children() if each.name() == "java")
    jvm.suspend()
    try:
        wait_until(lambda: jvm.status() == psutil.STATUS_STOPPED)
        shutil.copytree(folder, copy)
    finally:
        jvm.resume()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "streaming", "connectors"], cwd=REPOSITORY, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.fail(f"These tests need commit {RELEASE}. Try `git fetch --unshallow`. {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def assert_whole(release, tmp_path_factory):
    """Compares a job with one that this version trained from the start."""
    with UpgradedJob(tmp_path_factory.mktemp("reference"), "files") as reference:
        for batch in range(BATCHES):
            reference.feed(batch)
        reference.run("train", "--until-idle")
    expected_head, expected = committed(reference.checkpoint)
    of_table = [array for array in expected.values() if array.shape == (70_000, 4)]
    assert [array.any() for array in of_table] == [True] * 3, "the table and Adam's two slots"

    def check(job):
        head, arrays = committed(job.checkpoint)
        (seen,) = (array for array in arrays.values() if array.shape == (1000,))
        assert seen.tolist() == [1] * (BATCHES * ROWS) + [0] * (1000 - BATCHES * ROWS)
        assert (head.rows, head.steps) == (expected_head.rows, expected_head.steps)
        assert arrays.keys() == expected.keys()
        for key, array in arrays.items():
            np.testing.assert_array_equal(array, expected[key], key, strict=True)

    return check


@pytest.fixture(params=["files", "kafka", "dstream"])
def job(request, tmp_path):
    kafka = request.getfixturevalue("kafka") if request.param == "kafka" else None
    with UpgradedJob(tmp_path, request.param, kafka) as job:
        yield job


def test_a_job_that_was_stopped_goes_on_and_survives_a_second_restart(job, release, assert_whole, tmp_path):
    run = job.start_release(release)
    run.process.terminate()
    job.let_go(HELD, HELD + 1)
    run.finish()

    if job.kind == "files":  # until the first start, only Spark's checkpoint names the files that were trained
        before = job.head
        job.spark_checkpoint.rename(tmp_path / "away")
        refusal = job.run("train", "--until-idle", expect=2)
        assert "nothing else says which files have been trained. Restore it, or else `streamfit adopt`" in refusal
        assert job.head == before
        (tmp_path / "away").rename(job.spark_checkpoint)
    elif job.kind == "kafka":
        shutil.rmtree(job.spark_checkpoint)
    job.go_on(through=BATCHES - 2)

    if job.kind != "dstream":  # whose checkpoint still holds the release's function
        shutil.rmtree(job.spark_checkpoint)
    job.feed(BATCHES - 1)
    job.run("train", "--until-idle")

    assert_whole(job)


def test_a_batch_that_spark_planned_and_the_release_never_committed_is_trained(job, release, assert_whole):
    kill(job.start_release(release))
    job.let_go(HELD, HELD + 1)
    assert job.head.rows.read == HELD * ROWS

    job.go_on(through=BATCHES - 1)

    assert_whole(job)


def test_a_commit_that_spark_never_recorded_is_not_trained_again(job, release, assert_whole, tmp_path):
    run = job.start_release(release)
    copy_while_paused(run, job.spark_checkpoint, tmp_path / "in-the-batch")
    job.let_go(HELD)
    job.await_hold(run, HELD + 1)
    kill(run)
    job.let_go(HELD + 1)
    # No signal can be timed to fall between the two commits, so Spark's is taken back.
    shutil.rmtree(job.spark_checkpoint)
    (tmp_path / "in-the-batch").rename(job.spark_checkpoint)
    assert job.head.rows.read == (HELD + 1) * ROWS

    job.go_on(through=BATCHES - 1)

    assert_whole(job)
