import base64
import io
import re
import shlex
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from streamfit import ConfigError, InputError
from streamfit.cli.init.scaffold import write_job
from streamfit.cli.main import app
from streamfit.config.job import load_job

DEPLOY = Path(__file__).parents[2] / "deploy"
JOB = """\
[model]
builder = "model.py:build"
label = "y"
[source]
bootstrap_servers = "kafka:9092"
topics = ["clicks"]
[cluster]
workers = 3
[checkpoint]
path = "hdfs:///model"
[spark]
"spark.master" = "yarn"
"spark.executor.memoryOverhead" = "9g"
"spark.app.name" = "from the job; $(reboot)"
"""


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    def run(*options, text=JOB):
        (tmp_path / "job.toml").write_text(text)
        result = CliRunner().invoke(
            app, ["submit", str(tmp_path / "job.toml"), "--dry-run", *options], catch_exceptions=False
        )
        words = shlex.split(result.output)
        return words, dict(words[index + 1].split("=", 1) for index, word in enumerate(words) if word == "--conf")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, text in {"model.py": "import helper", "helper.py": "", "unrelated.py": "", "env.tar": ""}.items():
        (tmp_path / name).write_text(text)
    return run


def test_the_command_line_beats_the_job_which_beats_the_suggestions(dry_run):
    words, conf = dry_run("--packages=a:b:1", "--queue", "ml", "-c", "spark.executor.instances=5")

    assert words[2:4] == ["--master", "yarn"]
    assert words[-5:-3] == ["--queue", "ml"]
    assert (conf["spark.executor.instances"], conf["spark.executor.memoryOverhead"]) == ("5", "9g")
    assert (conf["spark.dynamicAllocation.enabled"], conf["spark.executor.failuresValidityInterval"]) == ("false", "1h")
    assert conf["spark.app.name"] == "from the job; $(reboot)"
    assert re.fullmatch(r"a:b:1,org\.apache\.spark:spark-sql-kafka-0-10_[\d.]+:[\d.]+", conf["spark.jars.packages"])


@pytest.mark.parametrize("flags", [[], ["-v"], ["--verbose"]])
def test_verbose_reaches_the_driver_only_when_asked_for_and_values_pass_unchanged(dry_run, flags):
    words, _ = dry_run("--driver-java-options", "-Dlevel=verbose -verbose:gc", *flags)

    assert words[words.index("--driver-java-options") + 1] == "-Dlevel=verbose -verbose:gc"
    assert words[words.index("train") + 1 : -1] == ["--verbose"] * len(flags)


def test_cluster_mode_ships_the_job_the_code_that_it_imports_and_the_environment(dry_run, tmp_path):
    words, conf = dry_run(
        "--properties-file", str(DEPLOY / "yarn" / "streamfit.conf"), "--env", str(tmp_path / "env.tar")
    )

    payload = re.search(r"launch\('(.*)'\)", Path(words[-3]).read_text())[1]
    assert zipfile.ZipFile(io.BytesIO(base64.b64decode(payload))).namelist() == ["helper.py", "job.toml", "model.py"]
    assert words[-2:] == ["train", "./job.toml"]
    assert conf["spark.archives"].endswith("env.tar#streamfit-env")
    assert conf["spark.pyspark.driver.python"] == "./streamfit-env/bin/python"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--deploy-mode", "cluster"], r"checkpoint\.path is relative"),
        (["--deploy-mode", "cluster", "--master", "spark://a:1"], "only on YARN and Kubernetes"),
        (["--conf", "spark.dynamicAllocation.enabled=true"], "Dynamic allocation"),
        (["--conf", "oops"], "KEY=VALUE"),
        (["--queue"], "needs a value"),
        (["program.py"], "no option of spark-submit"),
        (["--env", "absent.tar"], "venv-pack"),
    ],
)
def test_a_submission_that_could_not_work_is_refused(dry_run, options, message):
    with pytest.raises(ConfigError, match=message):
        dry_run(*options, text=JOB.replace("hdfs:///model", "model"))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["no", "yes"], "the chance of 'yes'"),
        ([0, 1], "yes or no"),
        ([0, 1, 2], "one of 3 classes"),
        ([0.5, 7], "a number"),
    ],
)
def test_init_chooses_the_task_from_the_label_and_keeps_names_as_text(tmp_path, labels, task):
    name = 'a\'"""\\{x}'
    rows = "".join(f"{label};{number if number else ''};w{number}\n" for number, label in enumerate(labels))
    (tmp_path / "sample.csv").write_text('Y;"{}";word\n'.format(name.replace('"', '""')) + rows)

    assert task in write_job(tmp_path / "sample.csv", "y", tmp_path / "job")[0]

    settings = load_job(tmp_path / "job" / "job.toml").settings
    assert list(settings.features) == [name, "word"]
    assert name in settings.model.options["start"]
    with pytest.raises(ConfigError, match="exists"):
        write_job(tmp_path / "sample.csv", "y", tmp_path / "job")


@pytest.mark.parametrize(("content", "message"), [(b"a,b\n1,2\n", "Found: a, b"), (b"", "empty"), (b"%PDF-1", "PDF")])
def test_init_says_why_it_cannot_use_a_sample(tmp_path, content, message):
    (tmp_path / "sample").write_bytes(content)

    with pytest.raises(InputError, match=message):
        write_job(tmp_path / "sample", "y", tmp_path)


def test_the_deployed_job_files_load_and_every_alert_has_a_runbook(tmp_path):
    embedded = (
        (DEPLOY / "kubernetes" / "application.yaml").read_text().partition("job.toml: |\n")[2].partition("---")[0]
    )
    (tmp_path / "job.toml").write_text(embedded)
    alerts = re.findall(r"- alert: (\w+)", (DEPLOY / "prometheus" / "alerts.yml").read_text())

    assert [load_job(folder / "job.toml").source.kind for folder in (tmp_path, DEPLOY / "compose")] == ["kafka"] * 2
    assert re.findall(r"### (Streamfit\w+)", (DEPLOY.parent / "docs" / "operations.md").read_text()) == alerts
