"""Faults that a running driver mends by itself, and those that it must give up on."""

import logging
import re
import signal
from collections import Counter
from functools import partial

import psutil
import pytest

import streamfit
from streamfit.cluster.transport import Client, Peer
from streamfit.protocol.messages import RunCommand, StopNode, Timeout
from streamfit.protocol.training import PutRows, ReadSnapshot, TakeSnapshot
from tests import models, tally
from tests.integration.harness import await_rows, drop, id_csv, node_processes, scrape, tallies
from tests.support import are_gone, wait_until


class Gate:
    """Holds the nodes of `models.gated_tally` in the middle of a batch."""

    def __init__(self, folder):
        self._folder = folder
        self.build = partial(models.gated_tally, str(folder))

    def close(self):
        for stale in self._folder.glob("waiting-*"):
            stale.unlink()
        (self._folder / "hold").touch()

    def await_nodes(self, count=1):
        wait_until(lambda: len(list(self._folder.glob("waiting-*"))) >= count, timeout=120)

    def open(self):
        (self._folder / "hold").unlink()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


def test_a_killed_program_is_replaced_in_place_and_a_lost_node_by_a_launch(
    make_trainer, gate, drops, checkpoint, caplog
):
    trainer = make_trainer(gate.build, workers=2)
    drop(drops, "a.csv", id_csv(range(100)))
    trainer.attach(source={"path": drops}, trigger="100ms")
    await_rows(trainer, 100)
    first = node_processes(trainer)

    gate.close()
    drop(drops, "b.csv", id_csv(range(100, 300)))
    gate.await_nodes(2)
    first[1][1].kill()
    gate.open()
    await_rows(trainer, 300)

    assert "node 1 on 127.0.0.1 was killed, perhaps for lack of memory" in caplog.text
    assert are_gone([program for _, program in first])
    second = node_processes(trainer)
    assert [supervisor for supervisor, _ in second] == [supervisor for supervisor, _ in first]

    second[0][0].kill()
    wait_until(lambda: scrape(trainer.metrics_url)["streamfit_retries_total{cluster}"] == 2)
    wait_until(lambda: scrape(trainer.metrics_url)["streamfit_workers_live"] == 2)
    drop(drops, "c.csv", id_csv(range(300, 310)))
    await_rows(trainer, 310)

    assert are_gone([process for node in second for process in node])
    assert tallies(checkpoint) == Counter(range(310))


@pytest.mark.long
def test_a_slow_node_is_left_alone_and_a_frozen_one_is_restarted(make_trainer, gate, tmp_path, drops, checkpoint):
    trainer = make_trainer(partial(tally.gated, str(tmp_path)), stall_timeout="9s")
    (tmp_path / "slow").touch()
    drop(drops, "a.csv", id_csv(range(32 * 48)))  # twelve seconds of steps
    trainer.attach(source={"path": drops}, trigger="100ms")
    ((_, program),) = node_processes(trainer)
    await_rows(trainer, 1536)
    assert scrape(trainer.metrics_url)["streamfit_retries_total{cluster}"] == 0

    (tmp_path / "slow").unlink()
    gate.close()
    drop(drops, "b.csv", id_csv(range(1536, 1600)))
    gate.await_nodes()
    program.send_signal(signal.SIGSTOP)
    gate.open()
    await_rows(trainer, 1600)

    assert are_gone([program])
    assert tallies(checkpoint) == Counter(range(1600))


@pytest.mark.long
def test_a_model_that_always_raises_on_step_3_ends_the_run_after_two_tries(train_backlog, drops, checkpoint, caplog):
    def on_step(ids):
        if 64 in ids:
            raise ArithmeticError("the third step")

    drop(drops, "a.csv", id_csv(range(200)))

    with pytest.raises(streamfit.ModelError, match=r"(?s)node . on 127\.0\.0\.1.*in on_step.*the third step") as raised:
        train_backlog(partial(models.tally, on_step=on_step), workers=2)

    assert raised.value.exit_status == 1
    assert sum("Trying again" in each.message for each in caplog.records if each.levelno == logging.WARNING) == 1
    assert not (checkpoint / "commits").exists()


@pytest.mark.long
def test_a_frozen_supervisor_is_noticed_and_ended_and_a_run_ends_when_its_retries_are_spent(make_trainer, drops):
    trainer = make_trainer(max_retries=0)
    trainer.attach(source={"path": drops})
    ((supervisor, program),) = node_processes(trainer)

    supervisor.suspend()

    with pytest.raises(streamfit.ClusterError, match=re.escape("(`max_retries`)")):
        trainer.await_termination(timeout=120)
    wait_until(lambda: are_gone([supervisor, program]))


def test_a_peer_without_the_token_can_neither_feed_control_nor_read_a_node(make_trainer, drops, checkpoint):
    import pyarrow as pa
    from pyarrow import flight

    trainer = make_trainer(models.tally)
    trainer.attach(source={"path": drops}, trigger="100ms")
    (node,) = trainer._service.workers.cluster.nodes
    program, supervisor = (
        Client(Peer(node.host, each.peer.port, "guess"), {Timeout.STALL: 10})
        for each in (node.program, node.supervisor)
    )
    rows = [pa.record_batch({"id": [1], "y": [0.0]})]

    for attempt in (
        lambda: program.put(PutRows("", [(0,)], 0), rows[0].schema, rows),
        lambda: program.call(RunCommand(10**6, TakeSnapshot(""))),
        lambda: program.read(ReadSnapshot("", "model", 0, 8)),
        lambda: supervisor.call(StopNode()),
    ):
        with pytest.raises(flight.FlightUnauthenticatedError):
            attempt()

    drop(drops, "a.csv", id_csv(range(5)))
    await_rows(trainer, 5)
    assert tallies(checkpoint) == Counter(range(5))
    assert trainer._service.workers.cluster.nodes[0] is node
    listening = {
        each.laddr.port
        for process in node_processes(trainer)[0]
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    assert listening == {node.program.peer.port, node.supervisor.peer.port}  # the ring's closes once the nodes have met
    assert all(node.program.peer.token not in " ".join(each.cmdline()) for each in node_processes(trainer)[0])
