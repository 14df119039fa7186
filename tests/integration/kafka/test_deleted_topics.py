"""What the ledger makes of a deleted topic."""

import uuid
from contextlib import closing

import pytest

from streamfit import InputError
from streamfit.protocol.ranges import Position
from streamfit.sources.kafka.ledger import SparkOffsets, TopicLedger, mark_of
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.kafka.subscription import Subscription
from streamfit_connectors.spark.logs import QueryLog
from tests.integration.kafka.support import numbers


def test_a_backlog_that_a_commit_recorded_is_a_loss_after_a_restart_and_is_counted_once(kafka, tmp_path):
    prefix, root = uuid.uuid4().hex, LocalFolder(tmp_path)
    doomed, lasting = ((kafka.create_topic(f"{prefix}-{name}"), 0) for name in "ab")
    kafka.produce(doomed[0], numbers(0, 10))

    def ledger(skips_lost):
        subscription = Subscription((kafka.address,), pattern=f"{prefix}-.*", skips_lost=skips_lost)
        return closing(TopicLedger(subscription, SparkOffsets(QueryLog(root, "spark"))))

    def locate(batch, end, head):
        with ledger(skips_lost=True) as skipping:
            return skipping.locate(Position(batch=batch, end=mark_of(end)), head)

    first = locate(0, {doomed: 4, lasting: 0}, Position())
    kafka.delete_topic(doomed[0])

    lost = rf"6 offsets of topic {doomed[0]}, partition 0 \(4 to 9\)"
    with ledger(skips_lost=False) as strict, pytest.raises(InputError, match=lost):
        strict.validate(first.position)
    second = locate(1, {lasting: 0}, first.position)
    assert (first.lost, second.lost, locate(2, {lasting: 0}, second.position).lost) == (0, 6, 0)


def test_a_named_topic_that_is_gone_ends_the_retries(kafka, topic):
    with closing(TopicLedger(Subscription((kafka.address,), (topic,)), None)) as ledger:
        assert list(ledger.require_topics()) == [(topic, 0)]
        kafka.delete_topic(topic)

        with pytest.raises(InputError, match=f"Topic {topic} was deleted"):
            ledger.require_topics()
