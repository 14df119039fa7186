"""Starts servers on loopback, prints their addresses as one JSON line, and runs until it is stopped."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from tests.services import Hdfs, Kafka, Yarn
from tests.services.jars import kafka_jars, spark_kafka_jars, yarn_jars
from tests.services.process import ServiceError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.services", description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help="any of kafka, hdfs and yarn")
    parser.add_argument("--fetch", action="store_true", help="only fill the cache of jars")
    arguments = parser.parse_args()
    if set(arguments.servers) - {"kafka", "hdfs", "yarn"} or not (arguments.servers or arguments.fetch):
        parser.error("name any of kafka, hdfs and yarn, or give --fetch")
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        if arguments.fetch:
            for fetch in (yarn_jars, kafka_jars, spark_kafka_jars):
                fetch()
        else:
            serve(arguments.servers)
    except (ServiceError, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(str(error))


def serve(servers: list[str]) -> NoReturn:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamfit-services-")))
        addresses = {}
        if "kafka" in servers:
            addresses["kafka"] = stack.enter_context(Kafka(directory / "kafka")).address
        if "hdfs" in servers or "yarn" in servers:
            addresses["hdfs"] = stack.enter_context(Hdfs(directory / "hdfs")).uri
        if "yarn" in servers:  # its entry is the value for HADOOP_CONF_DIR
            addresses["yarn"] = str(stack.enter_context(Yarn(directory / "yarn", addresses["hdfs"])).conf_directory)
        print(json.dumps(addresses), flush=True)
        while True:
            signal.pause()


def stop(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:  # a second signal must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    sys.exit(0)


if __name__ == "__main__":
    main()
