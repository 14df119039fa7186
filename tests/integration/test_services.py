import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from kafka import KafkaAdminClient

from tests.services import spark_kafka_jars
from tests.services.process import Jvm, ServiceError, accepts_connections
from tests.support import are_gone, of_living, wait_until

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.services"]


@pytest.fixture
def launch(tmp_path):
    launched = []

    def launch(*servers):
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        launched.append(subprocess.Popen([*COMMAND, *servers], cwd=ROOT, env=environment, stdout=subprocess.PIPE))
        return launched[-1]

    yield launch
    for process in launched:
        process.kill()
        process.communicate()


@pytest.mark.long
def test_both_servers_listen_on_loopback_only_and_sigterm_leaves_nothing(launch, tmp_path):
    command = launch("kafka", "hdfs")
    addresses = json.loads(command.stdout.readline())
    children = psutil.Process(command.pid).children(recursive=True)

    assert sorted(addresses) == ["hdfs", "kafka"]
    with KafkaAdminClient(bootstrap_servers=addresses["kafka"]) as admin:
        assert admin.list_topics() == []
    assert addresses["hdfs"].startswith("hdfs://127.0.0.1:")
    assert accepts_connections(int(addresses["hdfs"].rpartition(":")[2]))
    sockets = of_living(children, psutil.Process.net_connections)
    assert {socket.laddr.ip for each in sockets.values() for socket in each} == {"127.0.0.1"}

    command.terminate()

    assert command.wait(30) == 0
    assert command.stdout.read() == b""
    assert are_gone(children)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_starting_leaves_no_process(launch, number):
    command = launch("kafka")
    parent = psutil.Process(command.pid)
    wait_until(lambda: len(parent.children()) == 2)  # a JVM and its reaper
    children = parent.children()

    command.send_signal(number)

    assert command.wait(30) == {signal.SIGINT: 0, signal.SIGKILL: -9}[number]
    wait_until(lambda: are_gone(children))


def test_an_unknown_server_is_refused():
    done = subprocess.run([*COMMAND, "zookeeper"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "name any of kafka, hdfs and yarn" in done.stderr


def test_a_server_that_cannot_start_shows_its_log(tmp_path):
    with pytest.raises(ServiceError, match="Could not find or load main class Absent"):
        Jvm("absent", tmp_path, []).run("Absent")


def test_the_connector_comes_with_only_the_jars_that_spark_lacks():
    assert [jar.name.rpartition("-")[0] for jar in spark_kafka_jars()] == [
        "commons-pool2",
        "kafka-clients",
        "spark-sql-kafka-0-10_2.13",
        "spark-token-provider-kafka-0-10_2.13",
    ]
