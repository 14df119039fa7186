"""Late labels with Kafka on either side."""

import json
from datetime import UTC, datetime

import pytest

from tests.integration.harness import scrape
from tests.integration.joined import JOIN, OPTIONS, Directories, await_status, clicked, clicks, events, learned
from tests.offline_join import START
from tests.support import wait_until

FOR_EVER = {"retention.ms": "-1"}


def send(kafka, topic, rows, value):
    """Each message's own key and timestamp are the row's. Each half of the rows goes to a partition of its own."""
    producer = kafka.producer()
    for number, row in enumerate(rows):
        partition = 2 * number // len(rows)
        producer.send(topic, value(row), key=row.key.encode(), partition=partition, timestamp_ms=row.time)
    producer.close(30)


def as_json(event):
    return json.dumps({"id": event.id}).encode()


def test_two_backlogs_are_joined_on_the_messages_own_keys_and_times_and_replayed(kafka, make_trainer, checkpoint):
    shown, heard = (kafka.create_topic(partitions=2, config=FOR_EVER) for _ in range(2))
    send(kafka, shown, events(0, 900), as_json)
    send(kafka, heard, clicks(0, 900), lambda _: b"")
    source = {"bootstrap_servers": kafka.address, "topics": [shown], "format": "json", "max_records_per_batch": 300}
    source["starting"] = datetime.fromtimestamp(START / 1000 + 50, UTC)
    attached = {"source": source, "labels": JOIN | {"topics": [heard], "time": None, "max_records_per_batch": 300}}

    (trainer := make_trainer(options=OPTIONS)).attach(**attached, until_idle=True)
    trainer.await_termination()
    first, trainer = trainer.status(), make_trainer(options=OPTIONS)
    assert learned(checkpoint) == clicked(range(50, 796))
    assert (first["labels"]["y"]["matched"], first["labels"]["y"]["unmatched"]) == (421, 25)

    trainer.rollback(first["commit"] - 1, replay=True, **attached)
    send(kafka, heard, clicks(900, 1000), lambda _: b"")
    send(kafka, shown, events(900, 1000), as_json)
    trainer.attach(**attached)
    await_status(trainer, lambda status: status["rows"]["read"] == 950)

    assert learned(checkpoint) == clicked(range(50, 896))
    wait_until(lambda: scrape(trainer.metrics_url).get(f"streamfit_label_lag_records{{y,1,{heard}}}") == 0)


@pytest.mark.long
def test_events_from_a_directory_wait_while_the_labels_broker_is_down(kafka, make_trainer, checkpoint, tmp_path):
    streams, topic = Directories(tmp_path), kafka.create_topic(partitions=2, config=FOR_EVER)
    labels = JOIN | {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json"}
    labels["time"] = {"events": "time", "labels": "timestamp"}
    send(kafka, topic, clicks(0, 200), lambda label: json.dumps({"key": label.key}).encode())
    streams.add(events(0, 200))
    (trainer := make_trainer(options=OPTIONS)).attach(source=streams.attached()["source"], labels=labels)
    await_status(trainer, lambda status: status["rows"]["trained"] == 96)

    kafka.stop()
    try:
        streams.add(events(200, 500))
        assert await_status(trainer, lambda status: status["rows"]["read"] == 500)["rows"]["trained"] == 102
        wait_until(lambda: scrape(trainer.metrics_url).get("streamfit_label_source_reachable{y}") == 0)
    finally:
        kafka.start()
    send(kafka, topic, clicks(200, 500), lambda label: json.dumps({"key": label.key}).encode())

    await_status(trainer, lambda status: status["rows"]["trained"] == 396)
    assert learned(checkpoint) == clicked(range(396))


@pytest.mark.long
def test_events_from_a_topic_meet_labels_from_a_directory_over_restarts(kafka, make_trainer, checkpoint, tmp_path):
    streams, topic = Directories(tmp_path), kafka.create_topic(partitions=2, config=FOR_EVER)
    source = {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json"}
    source["transform"] = lambda rows: rows.withColumn("id", rows.id + 0)
    labels = streams.attached(time={"labels": "time"})["labels"]
    for first in range(0, 800, 200):
        streams.add(labels=clicks(first, first + 200))
        send(kafka, topic, events(first, first + 200), as_json)
        (trainer := make_trainer(options=OPTIONS, keep=1)).attach(source=source, labels=labels, until_idle=True)
        trainer.await_termination()

    assert (learned(checkpoint), trainer.status()["labels"]["y"]["read"]) == (clicked(range(696)), 400)
