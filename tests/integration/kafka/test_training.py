"""Kafka through the whole service."""

import json
import time
import uuid
from collections import Counter
from functools import partial

import psutil
import pytest

import streamfit
from streamfit.config.settings import CheckpointSettings
from streamfit.store import repairs
from streamfit.store.reader import Store
from streamfit_connectors.filesystems.locations import open_folder
from tests import models, tally
from tests.integration.harness import Job, await_rows, rejects, scrape, store_at, tallies
from tests.integration.kafka.support import secrets_of, transactions
from tests.services import spark_kafka_jars
from tests.support import of_living, wait_until


def events(ids):
    return [json.dumps({"id": each, "y": 0}).encode() for each in ids]


def source(kafka, topic, **more):
    return {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json", "trigger": "100ms"} | more


def lag(trainer):
    metrics = scrape(trainer.metrics_url)
    found = [value for name, value in metrics.items() if name.startswith("streamfit_feed_lag_records")]
    return sum(found) if found else None


@pytest.mark.long
def test_one_run_takes_tombstones_transactions_new_partitions_and_a_broker_restart(
    make_trainer, kafka, topic, checkpoint
):
    kafka.produce(topic, [*events([0]), None, b"", *events([1])])
    trainer = make_trainer(models.tally)
    trainer.attach(source=source(kafka, topic, group=f"group-{topic}"))
    status = await_rows(trainer, 4)
    assert status["rows"]["trained"] == 2
    assert status["reject_causes"] == {"tombstone": 1, "empty": 1}
    assert [each["origin"] for each in rejects(checkpoint)] == [
        f"topic {topic}, partition 0, offset {offset}" for offset in (1, 2)
    ]

    with transactions(kafka, topic) as write:
        write(events(range(2, 7)), "commit")
        write(events([40, 41, 42]), "abort")
        write(events([7, 8]), "commit")
    await_rows(trainer, 11)
    wait_until(lambda: lag(trainer) == 0)
    assert scrape(trainer.metrics_url)["streamfit_feed_lag_seconds"] == 0

    kafka.add_partitions(topic, 2)
    kafka.produce(topic, events(range(9, 20)), partition=1)
    await_rows(trainer, 22)

    kafka.stop()
    try:
        wait_until(lambda: scrape(trainer.metrics_url)["streamfit_source_reachable"] == 0)
        assert lag(trainer) is None
    finally:
        kafka.start()
    kafka.produce(topic, events(range(20, 30)))
    await_rows(trainer, 32)

    assert tallies(checkpoint) == Counter(range(30))
    wait_until(lambda: kafka.group_offsets(f"group-{topic}") == {(topic, 0): 27, (topic, 1): 11})


@pytest.mark.long
def test_lag_on_a_users_own_dataframe_counts_from_the_committed_model(spark, make_trainer, kafka, tmp_path, checkpoint):
    topic = kafka.create_topic(partitions=2)
    for partition in (0, 1):
        kafka.produce(topic, events(range(200 * partition, 200 * partition + 200)), partition)
    options = {"kafka.bootstrap.servers": kafka.address, "subscribe": topic, "startingOffsets": "earliest"}
    stream = spark.readStream.format("kafka").options(**options).load()
    trainer = make_trainer(partial(tally.gated, str(tmp_path)))
    trainer.attach(stream.selectExpr("inline(array(from_json(string(value), 'id int, y float')))"), trigger="100ms")
    await_rows(trainer, 400)

    (tmp_path / "hold").touch()
    minute_ago = round(time.time() * 1000) - 60_000
    for partition in (0, 1):
        kafka.produce(topic, events(range(400 + 300 * partition, 700 + 300 * partition)), partition, minute_ago)
    wait_until(lambda: list(tmp_path.glob("waiting-*")) and lag(trainer) == 600)
    kafka.produce(topic, events(range(1000, 1050)))
    wait_until(lambda: lag(trainer) == 650)
    metrics = scrape(trainer.metrics_url)
    (tmp_path / "hold").unlink()
    await_rows(trainer, 1050)

    assert metrics["streamfit_feed_lag_seconds"] >= 60
    assert metrics[f"streamfit_retention_headroom_records{{0,{topic}}}"] == 200
    assert tallies(checkpoint) == Counter(range(1050))


def test_deleted_records_stop_the_job_unless_it_is_told_to_skip_them(make_trainer, kafka, topic, checkpoint):
    def train(**more):
        trainer = make_trainer()
        trainer.attach(source=source(kafka, topic, **more), until_idle=True)
        assert trainer.await_termination(timeout=200)

    kafka.produce(topic, events(range(100)))
    train()
    kafka.produce(topic, events(range(100, 200)))
    kafka.delete_records(topic, before=150)

    with pytest.raises(streamfit.InputError, match=rf"50 offsets of topic {topic}, partition 0 \(100 to 149\)"):
        train()
    train(on_data_loss="skip")

    assert tallies(checkpoint) == Counter([*range(100), *range(150, 200)])
    assert store_at(checkpoint).head().lost_offsets == 50


def test_a_topic_that_is_made_anew_is_detected_and_can_be_adopted(make_trainer, kafka, topic, checkpoint):
    kafka.produce(topic, events(range(10)))
    trainer = make_trainer()
    trainer.attach(source=source(kafka, topic))
    await_rows(trainer, 10)

    kafka.delete_topic(topic)
    kafka.create_topic(topic)
    kafka.produce(topic, events(range(10, 40)))

    with pytest.raises(streamfit.InputError, match="streamfit adopt"):
        trainer.await_termination(timeout=120)
    assert tallies(checkpoint) == Counter(range(10))

    repairs.adopt(store_at(checkpoint), CheckpointSettings(path="unused"))
    trainer = make_trainer()
    trainer.attach(source=source(kafka, topic))
    await_rows(trainer, 40)
    assert tallies(checkpoint) == Counter(range(40))


@pytest.mark.long
def test_a_secured_topic_goes_through_two_workers_to_hdfs_and_survives_a_kill(spark, kafka, hdfs, tmp_path):
    topic = kafka.create_topic(partitions=3)
    store = Store(open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext))
    for partition in range(3):
        kafka.produce(topic, events(range(partition, 3000, 3)), partition)
    login = {"sasl": "SCRAM-SHA-512", "username": kafka.username, "password_env": "KAFKA_TEST_PASSWORD"}
    keys = source(kafka, topic, max_records_per_batch=300, connector_jars=list(map(str, spark_kafka_jars())))
    keys |= {
        "bootstrap_servers": kafka.addresses["SASL_SSL"],
        "security": login | {"ca_file": str(kafka.certificates.ca)},
    }
    with Job(tmp_path, source=keys, cluster={"workers": 2}, checkpoint={"path": store.root.uri}) as job:
        first = job.start("train", "--verbose")
        first.wait_for(lambda: store.head().batches >= 2)
        exposed = [str(scrape(first.metrics_url))]
        exposed += map(" ".join, of_living(first.family(), psutil.Process.cmdline).values())
        first.process.kill()
        assert store.head().rows.read < 3000

        exposed += [first.output, job.run("train", "--until-idle")]

        assert job.status()["rows"] == {"read": 3000, "trained": 3000, "rejected": 0, "skipped": 0, "waiting": 0}
    assert tallies(store) == Counter(range(3000))
    exposed += [store.root.read(name).decode("latin-1") for name in store.root.walk()]
    assert not [secret for secret in secrets_of(kafka) if any(secret in text for text in exposed)]


def test_a_pattern_goes_on_without_a_trained_topic_but_not_without_untrained_records(
    make_trainer, kafka, tmp_path, checkpoint
):
    prefix = uuid.uuid4().hex
    trained, untrained, lasting = (kafka.create_topic(f"{prefix}-{name}") for name in "abc")
    keys = source(kafka, None, topics=[], topic_pattern=f"{prefix}-.*")
    kafka.produce(trained, events(range(10)))
    trainer = make_trainer(partial(tally.gated, str(tmp_path)))
    trainer.attach(source=keys)
    await_rows(trainer, 10)

    kafka.delete_topic(trained)
    kafka.produce(lasting, events(range(10, 20)))
    await_rows(trainer, 20)
    assert store_at(checkpoint).head().lost_offsets == 0

    (tmp_path / "hold").touch()
    kafka.produce(lasting, events([20]))
    wait_until(lambda: list(tmp_path.glob("waiting-*")))
    kafka.produce(untrained, events(range(100, 107)))
    wait_until(lambda: lag(trainer) == 8)
    kafka.delete_topic(untrained)
    (tmp_path / "hold").unlink()

    with pytest.raises(streamfit.InputError, match=rf"7 offsets of topic {untrained}, partition 0 \(0 to 6\)"):
        trainer.await_termination(timeout=120)
    assert tallies(checkpoint) == Counter(range(21))
