import os

import pytest

from streamfit.tfos import TFCluster
from tests.integration.harness import nodes_under
from tests.support import are_gone, wait_until


@pytest.fixture
def sc(spark):
    return spark.sparkContext


@pytest.fixture
def start(sc):
    """Clusters that Spark feeds. None may leave a node behind."""
    started = []

    def run(function, arguments=None, nodes=2, num_ps=0, **options):
        options.setdefault("input_mode", TFCluster.InputMode.SPARK)
        started.append(TFCluster.run(sc, function, arguments, nodes, num_ps, **options))
        pids.extend(nodes_under(os.getpid()))
        return started[-1]

    others = set(nodes_under(os.getpid()))
    pids = []
    yield run
    for cluster in started:
        cluster._abandon()
    wait_until(lambda: are_gone(set(pids) - others))
