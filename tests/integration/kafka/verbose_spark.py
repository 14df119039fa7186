"""Runs in a process of its own, to have a Spark with its UI, its event log and verbose logging."""

import json
import logging
import os
import shutil
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from pyspark.errors import StreamingQueryException
from pyspark.sql import SparkSession

from streamfit_connectors.kafka.connector import connector_conf
from streamfit_connectors.kafka.reading import read_stream, spark_options
from streamfit_connectors.kafka.settings import KafkaOptions
from tests.integration.kafka.support import (
    drain,
    values_in,
)
from tests.services import spark_kafka_jars
from tests.services.process import LIGHT_JVM
from tests.support import of_living


def read_securely(directory):
    logging.basicConfig(level=logging.DEBUG)
    (directory / "events").mkdir()
    conf = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": LIGHT_JVM,
        "spark.ui.port": "0",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": str(directory / "events"),
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
    }
    conf |= connector_conf(conf, [str(jar) for jar in spark_kafka_jars()])
    spark = SparkSession.builder.config(map=conf).getOrCreate()
    spark.sparkContext.setLogLevel("DEBUG")
    jobs = [KafkaOptions(**job) for job in json.loads((directory / "jobs.json").read_text())]
    streams = [spark.readStream.format("kafka").options(**spark_options(job)).load() for job in jobs]
    os.environ["KAFKA_TEST_PASSWORD"] += "wrong"
    refused = read_stream(spark, jobs[1]).selectExpr("value")
    shutil.rmtree(directory / "tls")

    results = {"values": [values_in(drain(s, directory / f"checkpoint-{n}")) for n, s in enumerate(streams)]}
    for stream in streams:
        stream.explain(extended=True)
        stream.explain(mode="formatted")
    with pytest.raises(StreamingQueryException) as caught:
        drain(refused, directory / "checkpoint-refused")
    results["error"] = str(caught.value)
    results["commands"] = list(of_living(psutil.Process().children(recursive=True), psutil.Process.cmdline).values())

    api = f"api/v1/applications/{spark.sparkContext.applicationId}"
    pages = [
        "environment/",
        "jobs/",
        "SQL/",
        "StreamingQuery/",
        f"{api}/environment",
        f"{api}/sql?length=100",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (directory / "pages.txt").open("wb") as file:
        for page in pages:
            file.write(opener.open(f"{spark.sparkContext.uiWebUrl}/{page}", timeout=60).read())
    spark.stop()
    (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    read_securely(Path(sys.argv[1]))
