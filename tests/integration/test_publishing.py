"""From a poisoned stream to what is served."""

import itertools
import json
import logging
import uuid
from functools import partial

import numpy as np
import pytest

import streamfit
from streamfit.config.settings import CheckpointSettings
from streamfit.serving.versions import Versions
from streamfit.store import repairs
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.filesystems.locations import open_folder
from tests import models
from tests.integration.harness import Job, await_rows, drop, examples, id_csv, json_lines, rejects, scrape, store_at
from tests.support import wait_until

ROWS = 2560


def labelled(seed, rule=(1, -2, 0.5), count=ROWS):
    x, _ = examples(count, seed)
    return x, (x @ rule > np.random.default_rng(seed).logistic(0, 0.3, count)).astype("float32")


def accuracy(folder, version, rule=(1, -2, 0.5)):
    import tensorflow as tf

    model, (x, y) = tf.saved_model.load(str(folder / str(version))), labelled(999, rule)
    return np.mean((model.serve(x).numpy().ravel() > 0.5) == y)


@pytest.mark.long
def test_poison_is_never_published_and_a_lasting_shift_is_reported_and_then_learned(
    make_trainer, drops, checkpoint, tmp_path, caplog
):
    def start():
        guards = {"spike_factor": 3, "spike_patience": 2, "score_window": 2000}
        gate = {"publish_metric": "auc", "publish_limit": 0.9, "publish_every": "1s", "publish_keep": 100}
        made = make_trainer(models.classifier, batch_size=128, publish=served, **guards, **gate)
        made.attach(source={"path": drops, "format": "json", "max_files_per_batch": 1}, trigger="50ms")
        return made

    def feed(*batches):
        for x, y in batches:
            number = next(numbers)
            drop(drops, f"{number}.json", json_lines(x, y), modified=1000 + number)
        return await_rows(trainer, (number + 1) * ROWS)

    def flipped(seed):
        return labelled(seed, (-1, 2, -0.5))

    served, numbers = tmp_path / "served", itertools.count()
    trainer = start()
    feed(*map(labelled, range(10)))

    x, y = labelled(10)
    x[[5, 700]] = 1e30
    assert feed((x, y))["rows"]["skipped"] == 2 * 128

    healthy = trainer.status()
    status = feed(flipped(11), flipped(12))
    assert (status["weights_sha256"], status["held_batches"]) == (healthy["weights_sha256"], 2)
    assert status["rows"]["skipped"] == 2 * 128 + 2 * ROWS
    assert [each["origin"].rpartition(": ")[2] for each in rejects(checkpoint)] == ["11.json", "12.json"]

    status = feed(*map(labelled, range(13, 23)))
    assert (status["steps"], status["drift_alarms"]) == (healthy["steps"] + 200, 0)
    feed(flipped(23))
    trainer.stop()
    before_the_shift = Versions(LocalFolder(served)).cards()
    assert before_the_shift[0]["weights_sha256"] == status["weights_sha256"]
    assert all(accuracy(served, card["version"]) > 0.9 for card in before_the_shift)

    trainer = start()  # the guard and the detector must go on where they were
    caplog.clear()
    status = feed(*map(flipped, range(24, 32)))
    metrics = scrape(trainer.metrics_url)
    trainer.stop()

    assert status["held_batches"] == metrics["streamfit_held_batches_total"] == 4
    assert status["drift_alarms"] == metrics["streamfit_drift_alarms_total"] == 1
    assert "drift: the loss rose" in caplog.text
    assert metrics["streamfit_model_metric_recent{auc}"] > 0.9
    assert metrics["streamfit_published_age_seconds"] > 0
    after = Versions(LocalFolder(served)).cards()[: -len(before_the_shift)]
    assert after
    assert all(accuracy(served, card["version"], (-1, 2, -0.5)) > 0.9 for card in after)


@pytest.mark.long
def test_a_held_out_file_keeps_a_worse_model_off_hdfs_and_a_rollback_goes_past_the_gate(
    spark, make_trainer, hdfs, drops, checkpoint, tmp_path, caplog
):
    def train(*batches):
        for x, y in batches:
            drop(drops, f"{next(numbers)}.json", json_lines(x, y))
        gate = {"publish_metric": "loss", "publish_holdout": holdout, "publish_keep": 1}
        trainer = make_trainer(models.classifier, workers=2, batch_size=128, publish=versions.folder.uri, **gate)
        trainer.attach(source={"path": drops, "format": "json"}, until_idle=True)
        assert trainer.await_termination(timeout=240)
        return [(card["version"], card["commit"]) for card in versions.cards()]

    numbers, versions = itertools.count(), Versions(open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext))
    holdout = drop(tmp_path, "holdout.json", json_lines(*labelled(999, count=300)))
    caplog.set_level(logging.WARNING)

    assert train(labelled(0)) == [(1, 1)]
    assert train(labelled(1, (-1, 2, -0.5))) == [(1, 1)]
    assert "Commit 2 is not published: its loss is" in caplog.text

    repairs.roll_back(store_at(checkpoint), CheckpointSettings(path="unused"), 2)  # and dies before it publishes
    assert train() == [(2, 3)]
    assert versions.folder.names() == ["2"]
    assert versions.cards()[0]["position"]["batch"] == 1


@pytest.mark.long
def test_publishing_that_fails_is_tried_again_while_training_goes_on(make_trainer, drops, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    drop(drops, "a.csv", id_csv([1]))
    with monkeypatch.context() as patch:
        patch.setattr(Versions, "add", refuse)
        trainer = make_trainer(partial(models.tally, 4), publish=tmp_path / "served")
        trainer.attach(source={"path": drops}, trigger="100ms")
        wait_until(lambda: scrape(trainer.metrics_url).get("streamfit_publishes_total{failed}"))
        drop(drops, "b.csv", id_csv([2]))
        await_rows(trainer, 2)

    trainer.stop()

    assert [card["rows_trained"] for card in Versions(LocalFolder(tmp_path / "served")).cards()] == [2]


def test_a_holdout_that_is_not_there_is_refused_at_the_start(train_backlog, tmp_path):
    with pytest.raises(streamfit.ConfigError, match=r"`holdout` .*typo"):
        train_backlog(publish=tmp_path / "served", publish_metric="loss", publish_holdout=tmp_path / "typo")


@pytest.mark.long
def test_the_commands_publish_a_rollback_and_score_files_that_have_no_label(tmp_path):
    (tmp_path / "prepare.py").write_text(
        "def prepare(frame):\n    return frame.withColumns({'id': frame.number * 2, 'y': frame.delay > 0})\n"
    )
    source = {"transform": "prepare.py:prepare", "max_files_per_batch": 1}
    with Job(tmp_path, source=source, publish={"path": "served"}) as job:
        drop(job.drops, "a.csv", "number,delay\n1,0\n1,0\n", modified=1)
        drop(job.drops, "b.csv", "number,delay\n2,0\n", modified=2)
        job.run("train", "--until-idle")
        highest = Versions(LocalFolder(tmp_path / "served")).next_version()
        assert f"as version {highest}" in job.run("rollback", "--to", "1")
        drop(tmp_path, "new.csv", "number\n1\n2\n-1\n3,too many\n")

        output = job.run("predict", "new.csv", "out", "--keep", "number")

    rows = [json.loads(line) for file in tmp_path.glob("out/part-*") for line in file.read_text().splitlines()]
    assert [(row["_record"], row["number"], row["prediction"]) for row in rows] == [
        (2, 1, -2),
        (3, 2, 0),
        (4, -1, None),
    ]
    assert {row["model_version"] for row in rows} == {highest}
    assert "-2" in rows[2]["prediction_error"]
    assert "new.csv, record 5" in output
