"""The NumPy tally stands in for the Keras one in most integration tests, so the two must agree."""

from dataclasses import replace

import numpy as np
import pytest

from tests import models, tally
from tests.learning.harness import Job, cut
from tests.support import processes_of

DATA = {"id": np.random.default_rng(0).integers(0, 9, 45), "y": np.zeros(45, int)}


def test_it_reads_learns_and_reports_as_the_keras_tally_does_without_tensorflow(nodes, numpy_nodes):
    ours, keras = Job(numpy_nodes, tally.build, DATA), Job(nodes(2), models.tally, DATA)

    assert ours.signature.columns == keras.signature.columns
    for step in (
        lambda job: job.train(cut(DATA, 0, 20), splits=[3, 17]),
        lambda job: job.train(cut(DATA, 20, 45)),
        lambda job: job.score(DATA),
    ):
        found, expected = step(ours), step(keras)
        inexact = {name: pytest.approx(vars(expected)[name], rel=1e-5) for name in ("scores", "recent", "overall")}
        np.testing.assert_allclose(found.step_losses, expected.step_losses, rtol=1e-5)
        assert vars(found) == vars(replace(expected, step_losses=found.step_losses, baseline=None, **inexact))
    np.testing.assert_array_equal(ours.state().weights, keras.state().weights)
    program = processes_of(numpy_nodes.chief).program
    assert not [each.path for each in program.memory_maps() if "tensorflow" in each.path]
