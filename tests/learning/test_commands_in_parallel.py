"""Several of the driver's threads use the same nodes at once, as a commit and the next batch do."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import safetensors.numpy

from streamfit.protocol.training import FindFreePort, ReadSnapshot, TakeSnapshot
from tests import tally
from tests.learning.harness import Job
from tests.support import wait_until

DATA = {"id": np.arange(8), "y": np.zeros(8, int)}


def test_a_snapshot_is_read_during_a_step_and_each_waiting_command_gets_its_own_reply(numpy_nodes, tmp_path):
    nodes, job = numpy_nodes, Job(numpy_nodes, partial(tally.gated, str(tmp_path)), DATA)
    job.train(DATA)
    size = nodes.command(nodes.chief, TakeSnapshot("first"))["model"]

    (tmp_path / "hold").touch()
    with ThreadPoolExecutor() as pool:
        try:
            training = pool.submit(job.train, DATA)
            wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
            ports = [pool.submit(nodes.everywhere, FindFreePort()) for _ in range(2)]
            snapshot = b"".join(nodes.download(nodes.chief, ReadSnapshot("first", "model", 0, size)))
            assert not training.done()
        finally:
            (tmp_path / "hold").unlink()

    assert training.result().trained == 8
    assert all(port > 0 for each in ports for port in each.result())
    assert safetensors.numpy.load(snapshot)["tally"][:9, 0].tolist() == [-1] * 8 + [0]
    assert safetensors.numpy.load(job.state().parts["model"])["tally"][:9, 0].tolist() == [-2] * 8 + [0]
