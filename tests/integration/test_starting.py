"""What is refused before any data is read, and how."""

import os
import sys

import pytest
from pyspark.sql import SparkSession

import streamfit
from tests import models
from tests.integration.harness import drop, id_csv, nodes_under
from tests.support import are_gone, wait_until


@pytest.fixture(autouse=True)
def no_node_is_left():
    yield
    wait_until(lambda: are_gone(nodes_under(os.getpid())))


def test_more_workers_than_slots_are_refused_with_both_counts(train_backlog):
    with pytest.raises(streamfit.ConfigError, match=r"4 workers need 4 task slots, and Spark \(local\[3\]\) has 3"):
        train_backlog(workers=4)


def test_dynamic_allocation_is_refused_by_name(spark, train_backlog, monkeypatch):
    conf = spark.sparkContext.getConf().set("spark.dynamicAllocation.enabled", "true")
    monkeypatch.setattr(spark.sparkContext, "getConf", lambda: conf)

    with pytest.raises(streamfit.ConfigError, match=r"spark\.dynamicAllocation\.enabled=false"):
        train_backlog()


def test_the_advertised_address_can_be_set(make_trainer, drops):
    drop(drops, "a.csv", id_csv(range(5)))
    trainer = make_trainer(workers=2, address="127.0.0.2")
    trainer.attach(source={"path": drops}, until_idle=True)
    hosts = {node.host for node in trainer._service.workers.cluster.nodes}

    assert trainer.await_termination(timeout=200)
    assert hosts == {"127.0.0.2"}
    assert trainer.status()["rows"]["trained"] == 5


def test_an_address_that_the_host_lacks_is_refused_with_those_that_it_has(train_backlog):
    with pytest.raises(streamfit.ConfigError, match=r"This host has .*127\.0\.0\.1"):
        train_backlog(address="203.0.113.0/24")


def test_a_builder_that_raises_gives_its_traceback_and_the_host(train_backlog):
    def build():
        raise KeyError("no such layer")

    with pytest.raises(streamfit.ModelError, match=r"(?s)on 127\.0\.0\.1.*in build\n.*KeyError: 'no such layer'"):
        train_backlog(build, workers=2)


def test_an_uncompiled_model_is_refused(train_backlog):
    def build():
        import keras

        return keras.Sequential([keras.Input((1,), name="id"), keras.layers.Dense(1)])

    with pytest.raises(streamfit.StreamfitError, match="compile"):
        train_backlog(build)


def test_a_package_that_only_the_driver_has_is_named_with_the_host(train_backlog, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_on_the_driver", type(sys)("only_on_the_driver"))

    def build():
        import only_on_the_driver

        return only_on_the_driver.model()

    with pytest.raises(streamfit.ModelError, match=r"(?s)on 127\.0\.0\.1.*No module named 'only_on_the_driver'"):
        train_backlog(build)


def test_a_checkpoint_that_cannot_be_written_is_refused_by_path(train_backlog, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root

    with pytest.raises(streamfit.ConfigError, match=f"{tmp_path}/file/checkpoint"):
        train_backlog(models.tally, checkpoint=tmp_path / "file" / "checkpoint")


def test_a_missing_source_directory_is_refused_by_path(train_backlog, tmp_path):
    with pytest.raises(streamfit.ConfigError, match="typo does not exist"):
        train_backlog(source={"path": tmp_path / "typo"})


def test_a_batchs_jobs_have_the_session_and_the_scheduler_pool_of_the_thread_that_attached(spark, train_backlog, drops):
    def transform(frame):
        seen.add((SparkSession.getActiveSession() is not None, context.getLocalProperty("spark.scheduler.pool")))
        return frame

    seen, context = set(), spark.sparkContext
    drop(drops, "a.csv", id_csv(range(10)))
    context.setLocalProperty("spark.scheduler.pool", "training")
    try:
        train_backlog(source={"transform": transform})
    finally:
        context.setLocalProperty("spark.scheduler.pool", None)

    assert seen == {(True, "training")}
