import os
import sys

import pytest
from pyspark.sql import SparkSession

import streamfit
from tests import models
from tests.services import spark_kafka_jars
from tests.services.process import LIGHT_JVM


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    session = (
        SparkSession.builder.master("local[3]")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.driver.extraJavaOptions", LIGHT_JVM)
        .config("spark.jars", ",".join(map(str, spark_kafka_jars())))
        .config("spark.sql.shuffle.partitions", 2)
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.ui.port", 0)
        .config("spark.ui.showConsoleProgress", False)
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def drops(tmp_path):
    (tmp_path / "drops").mkdir(exist_ok=True)
    return tmp_path / "drops"


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def make_trainer(spark, checkpoint):
    """Trainers that are stopped when the test ends. XLA's trial is left to the tests that are about it."""
    made = []

    def make(build=models.tally, **settings):
        defaults = {"label": "y", "checkpoint": checkpoint, "batch_size": 32, "metrics_port": 0, "xla": False}
        made.append(streamfit.Trainer(spark, build, **defaults | settings))
        return made[-1]

    yield make
    for trainer in made:
        trainer.stop()


@pytest.fixture
def train_backlog(make_trainer, drops):
    def train(build=models.tally, source=None, **settings):
        trainer = make_trainer(build, **settings)
        trainer.attach(source={"path": str(drops)} | (source or {}), until_idle=True)
        assert trainer.await_termination(timeout=240)
        return trainer.status()

    return train
