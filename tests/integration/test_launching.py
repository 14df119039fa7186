"""From a sample file to a job that is checked and submitted."""

import gzip
import json
import re
import sys
from importlib.resources import files

import pytest

from streamfit.cli.launching.checks import Checks
from streamfit.config.job import load_job
from tests.integration.harness import REPOSITORY, Job, Run, drop, id_csv, store_at
from tests.services.process import LIGHT_JVM

UNEXPORTABLE = """

def unexportable():
    import sys

    if Path(sys.argv[0]).stem == "export_process":
        raise ImportError("only the executors have this package")
    return tally()
"""


@pytest.mark.long
def test_init_writes_a_job_that_is_submitted_to_a_standalone_cluster_and_learns(standalone, tmp_path):
    def streamfit(*arguments):
        environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "SPARK_LOCAL_IP": "127.0.0.1"}
        return Run([sys.executable, "-m", "streamfit", *arguments], tmp_path, environment).finish()

    lines = gzip.decompress((files("streamfit.cli.demo") / "flights2013.csv.gz").read_bytes()).splitlines()[:20_000]
    (tmp_path / "flights.csv").write_bytes(b"\n".join([lines[0].replace(b"dest,", b"to/'{x}',"), *lines[1:]]))
    assert "as one of 3 classes" in streamfit("init", "flights.csv", "--label", "origin", "--into", "my job")
    options = [word for key, value in standalone.conf(1).items() for word in ("--conf", f"{key}={value}")]

    output = streamfit(
        "submit", "my job/job.toml", "--until-idle", "--json-logs", "--driver-java-options", LIGHT_JVM, *options
    )

    (batch,) = [
        line for line in map(json.loads, filter(lambda each: each[:1] == "{", output.splitlines())) if "rows" in line
    ]
    assert batch["rows"] == {"trained": 19_999, "rejected": 0, "skipped": 0, "waiting": 0}
    assert len(output.splitlines()) < 15, output
    assert batch["scores"]["accuracy"] > 0.6
    assert any(app["name"] == "streamfit job" for app in standalone.report()["completedapps"])


@pytest.mark.long
def test_check_judges_rejects_beyond_the_first_file_and_tries_the_export_before_any_commit(spark, tmp_path):
    (tmp_path / "model.py").write_text((REPOSITORY / "tests" / "models.py").read_text() + UNEXPORTABLE)
    job = Job(tmp_path, "model.py:unexportable", publish={"path": "published"})
    drop(job.drops, "a.csv", id_csv(range(4)), modified=1000)
    drop(job.drops, "b.csv", id_csv(["x"] * 20 + [""]), modified=2000)

    found = dict(Checks(spark, load_job(job.file)).run())

    assert [name for name, outcome in found.items() if not isinstance(outcome, str)] == ["source", "export"], found
    assert re.search(r"\(84%\).*\n20 bad_value, such as .*b.csv, line 2.*\n1 missing_value", str(found["source"]))
    assert "only the executors have" in str(found["export"])


def test_check_tries_a_job_without_training_it_and_names_what_is_wrong(spark, kafka, tmp_path):
    def check(**sections):
        job = Job(tmp_path, "model.py:tally", **sections)
        return {
            name: outcome and f"{type(outcome).__name__}: {outcome}"
            for name, outcome in Checks(spark, load_job(job.file)).run()
        }

    (tmp_path / "model.py").write_text((REPOSITORY / "tests" / "models.py").read_text())
    topic = kafka.create_topic()
    kafka.produce(topic, [b'{"id": 1, "y": 0}', b"oops"])
    source = {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json", "starting": "latest"}

    found = check(source=source, model={"xla": "auto"})
    assert all(text.startswith("str: ") for text in found.values()), found
    assert "scored 1 records, and 1 were rejected" in found["source"]
    assert re.search(r"steps run .*: a step took .* ms with XLA, and .* ms without", found["loop"])
    assert "SavedModel" in found["export"]
    assert list((tmp_path / "checkpoint").iterdir()) == []

    drop(tmp_path / "drops", "a.csv", id_csv(range(5)))
    assert "wanted late; found id, y" in check(model={"label": "late"})["source"]

    found = check(cluster={"workers": 9}, source=source | {"topics": ["typo"]}, publish={"path": "model.py/out"})
    assert "Lower `workers`" in found["slots"]
    assert "no topic typo" in found["source"]
    assert "publish path" in found["publish"]
    assert (found["versions"], found["model"]) == (None, None)
    assert not store_at(tmp_path / "checkpoint").head().sequence
