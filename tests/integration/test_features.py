"""A job with no model code, through the service."""

import json
import subprocess
import sys
import uuid

import pytest
from pyspark.streaming import StreamingContext

import streamfit
from streamfit.serving.versions import CARD
from streamfit_connectors.filesystems.locations import open_folder
from tests.integration.harness import await_rows, drop, scrape, store_at
from tests.support import wait_until


def visits(count, **others):
    rows = (
        {"user": {"id": row % 20}, "visit": f"v{row}", "y": ("no", "yes")[row % 2], **others} for row in range(count)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def unchanged(frame):
    return frame


@pytest.mark.long
def test_features_are_inferred_once_and_kept_and_their_tables_are_measured(
    spark, make_trainer, drops, checkpoint, tmp_path, caplog
):
    def start(**settings):
        trainer = make_trainer("streamfit.models:linear", options={"capacity": 16, "learning_rate": 0.5}, **settings)
        trainer.attach(source={"path": drops, "format": "json", "transform": unchanged}, trigger=0.05)
        return trainer

    caplog.set_level("INFO", "streamfit")
    drop(drops, "1.json", visits(640))
    with start(workers=2, batch_size=8) as trainer:
        wait_until(
            lambda: trainer.await_termination(0) or "streamfit_id_table_size{ids}" in scrape(trainer.metrics_url)
        )
        metrics = scrape(trainer.metrics_url)
    drop(drops, "2.json", visits(16, later=1.5))
    with start(publish=tmp_path / "published") as trainer:
        wait_until(lambda: trainer.await_termination(0) or trainer.status()["batches"] == 2)

    assert "hardly a value comes twice" in caplog.text
    assert store_at(checkpoint).head().model.features == {
        "features": {"user.id": {"kind": "id", "dtype": "int64"}},
        "labels": {"y": {"column": "y", "task": "binary", "classes": ["no", "yes"]}},
    }
    assert metrics["streamfit_id_table_capacity{ids}"] == 16
    evictions = metrics["streamfit_id_table_evictions_total{capacity,ids}"]
    assert metrics["streamfit_id_table_admissions_total{ids}"] - evictions == metrics["streamfit_id_table_size{ids}"]
    assert evictions > 0
    card = json.loads((max((tmp_path / "published").iterdir()) / CARD).read_text())
    assert (card["transform"], card["serving"]["examples"]) == ("unchanged", {"user.id": "int64_list"})
    assert "not the source's values" in card["warning"]
    frame = spark.createDataFrame([((14,),), ((15,),), (None,)], "user struct<id: long>")
    no, yes, unknown = (row.prediction for row in streamfit.predict(frame, str(tmp_path / "published")).collect())
    assert no < unknown < yes
    with (
        pytest.raises(streamfit.ConfigError, match=r"user\.id: was id, is now number"),
        start(features={"user.id": "number"}) as edited,
    ):
        edited.await_termination(60)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:DStream is deprecated")
@pytest.mark.parametrize("origin", ["kafka", "dataframe", "dstream"])
def test_features_are_inferred_from_any_source(origin, request, spark, make_trainer, drops, checkpoint):
    text = visits(640, seen="31.01.2026 8:00")
    trainer = make_trainer("streamfit.models:linear", options={"capacity": 100, "learning_rate": 0.5})
    if origin == "kafka":
        topic = (kafka := request.getfixturevalue("kafka")).create_topic()
        kafka.produce(topic, text.encode().splitlines())
        trainer.attach(source={"bootstrap_servers": kafka.address, "topics": [topic], "format": "json"})
    elif origin == "dataframe":
        drop(drops, "1.json", text)
        trainer.attach(spark.readStream.schema("user struct<id: int>, seen string, y string").json(str(drops)))
    else:
        batches = [spark.sparkContext.parallelize(text.splitlines(), 2)]
        trainer.attach(StreamingContext(spark.sparkContext, 0.2).queueStream(batches), source={"format": "json"})

    status = await_rows(trainer, 640)

    features = store_at(checkpoint).head().model.features["features"]
    assert {name: each["kind"] for name, each in features.items()} == {"user.id": "id", "seen": "time"}
    assert status["rows"]["trained"] == 640
    assert status["overall_scores"]["auc"] > 0.9


@pytest.mark.long
def test_init_samples_a_directory_on_hdfs(spark, hdfs, tmp_path):
    folder = open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext)
    folder.create("1.json", visits(300).encode())

    command = [sys.executable, "-m", "streamfit", "init", folder.uri, "--label", "y", "--into", tmp_path]

    assert "The job reads all 300 records" in subprocess.check_output(command, text=True)
    assert f'path = "{folder.uri}"' in (tmp_path / "job.toml").read_text()
