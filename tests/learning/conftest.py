import pytest

from tests import tally
from tests.learning.harness import Nodes


@pytest.fixture(scope="package")
def _running():
    running = {}
    yield running
    for nodes in running.values():
        nodes.stop()


@pytest.fixture
def nodes(_running, tmp_path_factory):
    """Gives a group of the wanted size. Tests share it, because TensorFlow is slow to import."""

    def group(size):
        if size in _running and _running[size].broken:
            _running.pop(size).stop()
        if size not in _running:
            _running[size] = Nodes(size, tmp_path_factory.mktemp("nodes"))
        return _running[size]

    return group


@pytest.fixture
def numpy_nodes(tmp_path):
    nodes = Nodes(2, tmp_path, tally.PROGRAM)
    yield nodes
    nodes.stop()
