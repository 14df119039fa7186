"""A faulty launch on the checkpoint of a running job is refused, and that job goes on."""

from collections import Counter
from contextlib import closing, suppress

import pytest

import streamfit
from streamfit.cluster.halt import Halt
from streamfit.cluster.nodes import Cluster
from streamfit.config.settings import CheckpointSettings
from streamfit.engine import takeover
from streamfit.store import signals
from streamfit.store.fencing import newest_epoch
from streamfit.store.writer import Writer
from tests.integration.harness import await_rows, drop, id_csv, store_at, tallies
from tests.integration.kafka.support import secured


@pytest.mark.long
def test_faulty_launches_leave_the_running_job_alone_and_a_sound_one_replaces_it(
    make_trainer, kafka, drops, checkpoint, tmp_path, monkeypatch
):
    def refuse(error, message, source, **settings):
        with pytest.raises(error, match=message):
            make_trainer(**settings).attach(source=source)
        assert newest_epoch(store_at(checkpoint).root) == 1

    topic = kafka.create_topic()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("KAFKA_TEST_PASSWORD", "not-this-one")
    topics = {"format": "json", "bootstrap_servers": kafka.address}
    login = secured(kafka, topic, "PLAIN").model_dump(exclude_defaults=True)
    first = make_trainer()
    first.attach(source={"path": drops}, trigger="100ms")

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "launch", lambda *_: pytest.fail("a node was started"))
        refuse(streamfit.ConfigError, r"elsewhere, and the checkpoint's job reads .*drops", {"path": elsewhere})
        refuse(streamfit.ConfigError, "no topic typo", topics | {"topics": ["typo"]})
        refuse(streamfit.ConfigError, "Authentication failed", topics | login)
        drop(drops, "a.csv", id_csv(range(10)))
        await_rows(first, 10)
        refuse(streamfit.ConfigError, r"the source is now .*elsewhere", {"path": elsewhere})
        refuse(streamfit.ConfigError, "the source is now Kafka", topics | {"topics": [topic]})
        refuse(streamfit.ConfigError, "another stream", {"path": drops, "kind": "dstream"})
    transform = {"path": drops, "transform": lambda frame: frame.select("typo")}
    refuse(streamfit.ConfigError, r"(?s)`transform` raised.*streamfit stop", transform)

    drop(drops, "b.csv", id_csv(range(10, 20)))
    await_rows(first, 20)

    sound = make_trainer()
    sound.attach(source={"path": drops}, trigger="100ms")
    assert newest_epoch(store_at(checkpoint).root) == 2
    with suppress(streamfit.Superseded):  # within one session, Spark may stop the older query before it can notice
        assert first.await_termination(timeout=120)
    drop(drops, "c.csv", id_csv(range(20, 30)))
    await_rows(sound, 30)
    assert tallies(checkpoint) == Counter(range(30))


@pytest.mark.parametrize("ended", [False, True], ids=["crashed", "ended"])
def test_a_job_that_died_before_its_first_commit_may_be_corrected(checkpoint, monkeypatch, ended):
    monkeypatch.setattr(takeover, "_PATIENT_SECONDS", 0)
    store = store_at(checkpoint)
    epoch = Writer(store, CheckpointSettings(path="unused")).epoch
    takeover.announce_source(store, epoch, "file:/typo")
    if ended:
        signals.mark_ended(store, epoch)
    before = store.root.names("epochs")

    with closing(takeover.Takeover(store, Halt())) as launch:
        launch.ping()
        launch.require_same_source("file:/corrected")

    assert store.root.names("epochs") == before
