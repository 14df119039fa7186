"""What the ledger makes of a deleted topic, with Spark's offset log written by the test."""

import uuid
from contextlib import closing

import pytest

from streamfit import InputError
from streamfit.sources.kafka.ledger import TopicLedger
from streamfit.store.manifest import NOTHING, Manifest, Position
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.kafka.offsets import format_offsets
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.spark.logs import QueryLog
from tests.integration.kafka.support import numbers


def test_a_backlog_that_a_commit_recorded_is_a_loss_after_a_restart_and_is_counted_once(kafka, tmp_path):
    prefix, root = uuid.uuid4().hex, LocalFolder(tmp_path)
    doomed, lasting = ((kafka.create_topic(f"{prefix}-{name}"), 0) for name in "ab")
    kafka.produce(doomed[0], numbers(0, 10))

    def ledger(skips_lost):
        subscription = Subscription((kafka.address,), pattern=f"{prefix}-.*", skips_lost=skips_lost)
        return TopicLedger(subscription, QueryLog(root, "spark"), None)

    def commit(batch, end, head):
        root.create(f"spark/offsets/{batch}", f"v1\n{{}}\n{format_offsets(end)}".encode())
        position, lost = ledger(skips_lost=True).locate(Position(batch=batch), head)
        return Manifest(position=position, lost_offsets=head.lost_offsets + lost)

    head = commit(0, {doomed: 4, lasting: 0}, NOTHING)
    kafka.delete_topic(doomed[0])

    with pytest.raises(InputError, match=rf"6 offsets of topic {doomed[0]}, partition 0 \(4 to 9\)"):
        ledger(skips_lost=False).check_start(head)
    head = commit(1, {lasting: 0}, head)
    assert head.lost_offsets == commit(2, {lasting: 0}, head).lost_offsets == 6


def test_a_named_topic_that_is_gone_ends_the_retries(kafka, topic, tmp_path):
    ledger = TopicLedger(Subscription((kafka.address,), (topic,)), QueryLog(LocalFolder(tmp_path), "spark"), None)
    with closing(ledger.gauge()) as gauge:
        gauge.require_source()
        kafka.delete_topic(topic)

        with pytest.raises(InputError, match=f"Topic {topic} was deleted"):
            gauge.require_source()
