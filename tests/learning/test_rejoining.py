"""Nodes whose ring broke in mid-batch join another, and train on with the graphs that they have."""

import pytest

from streamfit.protocol.errors import ClusterError
from streamfit.protocol.training import JoinRing, LeaveRing
from tests import models
from tests.learning.harness import Job
from tests.learning.reference import rows


@pytest.mark.parametrize("sync_every", [1, 2])
def test_a_batch_is_replayed_to_the_same_bits_on_a_new_ring(nodes, sync_every):
    group, data = nodes(2), rows(40)
    job = Job(group, models.network, data, sync_every=sync_every)
    start = job.state()
    report, trained, traces = job.train(data), job.state(), job.ask(lambda learner: learner.traces)

    group.ask(group.nodes[1], LeaveRing())
    with pytest.raises(ClusterError, match="Node 1 has left the ring"):
        job.train(data)
    group.everywhere(JoinRing(group.open_ports()))
    group.broken = False
    job.load(start)

    assert (job.train(data), job.state()) == (report, trained)
    assert job.ask(lambda learner: learner.traces) == traces
