"""Backfill, replay, migration and challengers on a topic."""

import json

import pytest

import streamfit
from tests.integration import life

DAY_MS = 86_400_000


@pytest.mark.long
def test_each_record_is_learned_once_through_a_backfill_a_promotion_a_replay_and_a_migration(
    make_trainer, kafka, checkpoint, tmp_path
):
    topic = kafka.create_topic(partitions=2, config={"retention.ms": "-1"})

    def produce(ids, partition, day):
        values = [json.dumps({"id": each, "y": 0}).encode() for each in ids]
        kafka.produce(topic, values, partition, day * DAY_MS, linger_ms=30_000)

    produce(range(10), 0, 0)  # the history has these too
    source = {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json", "starting": "latest"}

    def send(number):
        produce(life.ids_of(number), number % 2, number + 1)

    trainer, good = life.live_a_life(make_trainer, checkpoint, tmp_path, source, send, "1970-01-04..1970-01-04")

    before = trainer.status()
    kafka.delete_records(topic, 5, partition=1)
    with pytest.raises(streamfit.InputError, match=rf"5 offsets of topic {topic}, partition 1 \(0 to 4\)"):
        trainer.rollback(good, replay=True, source=source)
    assert trainer.status() == before
    trainer.rollback(good, replay=True, exclude=str(good + 1), source=source)
    trainer.migrate()
    trainer.attach(source=source, until_idle=True)
    assert trainer.await_termination(120)
    assert trainer.status()["rows"]["skipped"] == 2 * life.BATCH
