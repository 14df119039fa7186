"""Commits that run beside training or lag behind it, and the batches that are replayed from the range log."""

import json
import shutil
import threading
from collections import Counter

import pytest

import streamfit
from streamfit.cli.inspection import history
from streamfit.cluster.nodes import Cluster
from streamfit.sources.files.batch import FileBatch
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
