"""Spark's own logging stays out of a command's output, unless the user has configured it."""

import sys

import pytest

from tests.integration.harness import Run, spark_submit
from tests.services.process import LIGHT_JVM

PROGRAM = f"""
import threading

import pytest
from py4j.protocol import Py4JError

from streamfit.cli.session import spark_session

conf = {{"spark.master": "local[1]", "spark.ui.enabled": "false", "spark.driver.extraJavaOptions": "{LIGHT_JVM}"}}
with spark_session(conf | {{"spark.ui.showConsoleProgress": "false"}}, verbose=False) as spark:
    print("started", flush=True)
    %s
    print("our message", flush=True)
"""
FAILING_QUERY = """
    try:
        spark.sql("select cast(concat('x', id) as int) from range(1)").collect()
    except Exception:
        pass
"""
DYING_JVM = """
    context = spark.sparkContext
    total = context.accumulator(0)
    context.parallelize([1]).foreach(total.add)
    # A JVM that exits breaks the call that Py4J's finalizer thread may be in. A timeout does so without a race.
    pause = context._jvm.Thread.sleep
    context._gateway._gateway_client.get_thread_connection().socket.settimeout(0.01)
    with pytest.raises(Py4JError):
        pause(60_000)
    closed = threading.Event()
    context._accumulatorServer.close_request = lambda _: closed.set()
    context._gateway.proc.kill()
    assert closed.wait(60)
"""
LOG4J = """
rootLogger.level = info
rootLogger.appenderRef.console.ref = console
appender.console.type = Console
appender.console.name = console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = mine %m%n
"""


def written(folder, body):
    (folder / "program.py").write_text(PROGRAM % body)
    return folder / "program.py"


@pytest.mark.long
def test_under_spark_submit_a_failing_query_prints_nothing(tmp_path):
    lines = spark_submit([written(tmp_path, FAILING_QUERY)], tmp_path, {}).finish().splitlines()

    assert lines[-2:] == ["started", "our message"]
    assert len(lines) < 10, lines


@pytest.mark.long
def test_a_log_configuration_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "log4j2.properties").write_text(LOG4J)

    output = spark_submit([written(tmp_path, "")], tmp_path, {}, {"SPARK_CONF_DIR": str(tmp_path)}).finish()

    assert "mine Successfully stopped SparkContext" in output


def test_a_dying_jvm_prints_no_traceback(tmp_path):
    run = Run([sys.executable, written(tmp_path, DYING_JVM)], tmp_path, {"SPARK_LOCAL_IP": "127.0.0.1"})

    assert run.finish().splitlines() == ["started", "our message"]
