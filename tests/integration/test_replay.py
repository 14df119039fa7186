"""Commits that run beside training or lag behind it, and the batches that are replayed from the range log."""

import json
import shutil
import threading
from collections import Counter

import pytest

import streamfit
from streamfit.cli.inspection import history
from streamfit.cluster.nodes import Cluster
from streamfit.engine import service
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.source import FileSource
from streamfit.sources.kafka.batch import MessageBatch
from streamfit.store.ranges import RangeLog
from streamfit.store.writer import Writer
from streamfit_connectors.kafka.broker import Broker
from streamfit_connectors.kafka.errors import BrokerUnreachable
from tests.integration.harness import Job, await_rows, drop, id_csv, node_processes, scrape, store_at, tallies
from tests.support import wait_until


@pytest.fixture(params=["files", "kafka"])
def stream(request, drops):
    """The keys of a source whose batches have ten rows, and a function that adds the batch with a number."""

    def ids(number):
        return range(10 * number, 10 * number + 10)

    if request.param == "files":
        keys = {"path": drops, "max_files_per_batch": 1, "trigger": "50ms"}
        return keys, lambda number: drop(drops, f"{number}.csv", id_csv(ids(number)), modified=1000 + number)
    kafka = request.getfixturevalue("kafka")
    topic = kafka.create_topic()
    keys = {"bootstrap_servers": kafka.address, "topics": [topic], "max_records_per_batch": 10, "trigger": "50ms"}

    def add(number):
        kafka.produce(topic, [json.dumps({"id": each, "y": 0}).encode() for each in ids(number)], linger_ms=30_000)

    return keys | {"format": "json"}, add


def engine(trainer):
    return trainer._service._runner.state


def test_the_next_batch_trains_during_a_commit_and_neither_is_reported_before_it_is_durable(
    make_trainer, drops, checkpoint, monkeypatch
):
    commit, may_commit = Writer.commit, threading.Event()
    monkeypatch.setattr(Writer, "commit", lambda *arguments: may_commit.wait(120) and commit(*arguments))
    for number in range(3):
        drop(drops, f"{number}.csv", id_csv(range(10 * number, 10 * number + 10)), modified=1000 + number)
    trainer = make_trainer()
    trainer.attach(source={"path": drops, "max_files_per_batch": 1}, trigger="50ms")

    wait_until(lambda: engine(trainer).applied == 2 and len(engine(trainer).logged) == 3)
    wait_until(lambda: scrape(trainer.metrics_url).get("streamfit_feed_lag_files") == 3)
    assert scrape(trainer.metrics_url)["streamfit_rows_total{trained}"] == 0
    may_commit.set()

    assert await_rows(trainer, 30)["commit"] == 3
    assert tallies(checkpoint) == Counter(range(30))


def test_batches_since_the_commit_are_replayed_after_a_lost_node_and_after_a_crash_without_sparks_checkpoint(
    make_trainer, stream, checkpoint, tmp_path, capsys
):
    keys, add = stream
    add(0)
    trainer = make_trainer(checkpoint_every="1h")
    trainer.attach(source=keys)
    await_rows(trainer, 10)
    for number in (1, 2):
        add(number)
    wait_until(lambda: engine(trainer).applied == 2)

    node_processes(trainer)[0][1].kill()
    wait_until(lambda: engine(trainer).retries.times and engine(trainer).applied == 2)
    trainer._service.stop(is_forced=True)
    trainer.stop()
    assert tallies(checkpoint) == Counter(range(10))

    shutil.rmtree(checkpoint / "spark")
    add(3)
    trainer = make_trainer(checkpoint_every="1h")
    trainer.attach(source=keys, until_idle=True)
    assert trainer.await_termination(timeout=120)

    assert tallies(checkpoint) == Counter(range(40))
    assert (trainer.status()["batches"], trainer.status()["commit"]) == (4, 3)
    history(Job(tmp_path).file, as_json=False)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.endswith("drops: 2.csv, 3.csv" if "path" in keys else f"{keys['topics'][0]}/0 20..40")


def test_a_commit_falls_due_in_a_quiet_spell_and_at_a_stop(make_trainer, drops, checkpoint):
    for every, first in (("1s", 0), ("1h", 20)):
        drop(drops, f"{first}.csv", id_csv(range(first, first + 10)))
        with make_trainer(checkpoint_every=every) as trainer:
            trainer.attach(source={"path": drops}, trigger="50ms")
            await_rows(trainer, first + 10)
            drop(drops, f"{first + 10}.csv", id_csv(range(first + 10, first + 20)))
            await_rows(trainer, 20) if every == "1s" else wait_until(lambda: engine(trainer).trained)

    assert tallies(checkpoint) == Counter(range(40))


def test_a_failure_of_the_source_the_log_or_the_store_leaves_the_nodes_running(
    make_trainer, stream, checkpoint, monkeypatch
):
    def fail_once(owner, name, error):
        def failing(*arguments):
            if threading.current_thread().name == "streamfit-lag":
                return original(*arguments)
            monkeypatch.setattr(owner, name, original)
            raise error

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, failing)

    keys, add = stream
    add(0)
    trainer = make_trainer()
    trainer.attach(source=keys)
    await_rows(trainer, 10)
    nodes = node_processes(trainer)

    if "path" in keys:
        fail_once(FileBatch, "send", RuntimeError("Spark's job was aborted"))
    else:
        fail_once(Broker, "extents", BrokerUnreachable("no answer within 10 s"))
    fail_once(RangeLog, "append", OSError("safe mode"))
    fail_once(Writer, "commit", OSError("safe mode"))
    add(1)
    await_rows(trainer, 20)

    assert +trainer._state.retries == {"source": 1, "storage": 2}
    assert node_processes(trainer) == nodes
    assert tallies(checkpoint) == Counter(range(20))


def test_a_misspelt_label_is_refused_before_any_node_starts(make_trainer, stream, checkpoint, monkeypatch):
    monkeypatch.setattr(Cluster, "launch", lambda *_: pytest.fail("a node was started"))
    keys, add = stream
    add(0)
    trainer = make_trainer(label="why")
    trainer.attach(source=keys)

    with pytest.raises(streamfit.InputError, match=r"For `label`, the source has no column why"):
        trainer.await_termination(timeout=120)
    assert not store_at(checkpoint).root.names("epochs")


def test_a_sample_that_spark_never_delivers_does_not_hold_up_the_start(spark, train_backlog, drops, monkeypatch):
    def never(*_):
        spark.sparkContext.parallelize([0], 1).foreach(lambda _: threading.Event().wait())

    monkeypatch.setattr(service, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(FileSource, "require_labels", never)
    drop(drops, "a.csv", id_csv(range(10)))

    assert train_backlog()["rows"]["trained"] == 10


def test_no_file_is_missed_if_sparks_checkpoint_goes_just_as_its_query_starts(
    train_backlog, drops, checkpoint, monkeypatch
):
    def open_and_lose(source):
        stream, log = open_stream(source)
        log.delete()
        return stream, log

    for number in range(2):
        drop(drops, f"{number}.csv", id_csv(range(10 * number, 10 * number + 10)), modified=2000 + number)
    train_backlog(source={"max_files_per_batch": 1})
    drop(drops, "2.csv", id_csv(range(20, 30)), modified=1000)
    open_stream = FileSource._open_stream
    monkeypatch.setattr(FileSource, "_open_stream", open_and_lose)

    train_backlog(source={"max_files_per_batch": 1})

    assert tallies(checkpoint) == Counter(range(30))


def test_a_query_that_outlives_a_failure_is_stopped_before_the_next_one_is_opened(
    make_trainer, drops, checkpoint, monkeypatch
):
    def fail_once(_):
        monkeypatch.setattr(FileSource, "poll", poll)
        raise OSError("safe mode")

    def note_and_open(source):
        was_active.append(source._query and source._query.handle.isActive)
        return open_stream(source)

    poll, open_stream, was_active = FileSource.poll, FileSource._open_stream, []
    monkeypatch.setattr(FileSource, "poll", fail_once)
    monkeypatch.setattr(FileSource, "_open_stream", note_and_open)
    trainer = make_trainer()
    trainer.attach(source={"path": drops}, trigger="50ms")
    wait_until(lambda: len(was_active) == 2)
    drop(drops, "a.csv", id_csv(range(10)))
    await_rows(trainer, 10)

    assert was_active == [None, False]
    assert tallies(checkpoint) == Counter(range(10))


def test_a_replay_names_a_kafka_secret_that_has_gone_since_the_start(make_trainer, kafka, tmp_path, monkeypatch):
    def lose_the_secret(*_):
        secret.unlink()
        raise RuntimeError("Spark's job was aborted")

    (secret := tmp_path / "password").write_text(kafka.password)
    kafka.produce(topic := kafka.create_topic(), [b'{"id": 0, "y": 0}'])
    monkeypatch.setattr(MessageBatch, "send", lose_the_secret)
    login = {"sasl": "PLAIN", "username": kafka.username, "password_file": secret}
    keys = {"bootstrap_servers": kafka.addresses["SASL_PLAINTEXT"], "topics": [topic], "security": login}
    trainer = make_trainer()
    trainer.attach(source=keys | {"format": "json"})

    with pytest.raises(streamfit.ConfigError, match="password_file"):
        trainer.await_termination(timeout=120)
