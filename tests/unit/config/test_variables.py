import pytest

from streamfit import ConfigError
from streamfit.cli.launching.submission import submission
from streamfit.config.job import load_job

JOB = """
{top}
[model]
builder = "streamfit.models:auto"
label = "y"
{model}
[source]
{source}
[checkpoint]
path = "{checkpoint}"
{rest}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, value in {"ROOT": "hdfs://nn/a b", "N": "3", "RATE": "0.5", "EMPTY": "", "ODD": '"${N}\\1'}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)

    def load_job_with(top="", model="", source='path = "drops"', checkpoint="checkpoint", rest=""):
        (tmp_path / "job.toml").write_text(JOB.format(**locals()))
        return load_job(tmp_path / "job.toml")

    return load_job_with


def test_places_addresses_and_numbers_come_from_the_environment(load):
    job = load(
        source='bootstrap_servers = "k${N}:9092"\ntopics = ["${N}"]\ntrigger = "${UNSET:-5s}"',
        checkpoint="${ROOT}/${EMPTY:-prod}/$${N}/${ODD}",
        rest='[cluster]\nworkers = "${N}"\n[spark]\nspark.master = "local[${N}]"',
    )

    assert job.settings.checkpoint.path == 'hdfs://nn/a b/prod/${N}/"${N}\\1'
    assert (job.source.bootstrap_servers, job.source.topics, job.source.trigger) == (("k3:9092",), ("3",), 5)
    assert (job.settings.cluster.workers, job.spark) == (3, {"spark.master": "local[3]"})


@pytest.mark.parametrize("name", ["UNSET", "EMPTY"])
def test_a_variable_with_no_value_is_named_with_its_key(load, name):
    with pytest.raises(ConfigError, match=f"checkpoint.path: the variable {name} is not set"):
        load(checkpoint=f"/a/${{{name}}}")


def test_text_that_has_a_meaning_as_it_stands_keeps_it(load, tmp_path):
    (tmp_path / "${N}").mkdir()

    job = load(
        model='fill = { path = "${N}" }\nclasses = ["${N}", "$${UNSET}"]\noptions = { host = "${UNSET}" }',
        source='path = "${N}"\nformat = "avro"\nschema_registry = "http://me:${N}@registry:808${N}"',
        rest='[spark]\n"spark.driver.extraJavaOptions" = "-Dx=${N} ${env:N}"',
    )

    model = job.settings.model
    assert (model.fill, model.classes, model.options) == (
        {"path": "${N}"},
        {"y": ("${N}", "$${UNSET}")},
        {"host": "${UNSET}"},
    )
    assert (job.source.path, job.source.schema_registry) == (f"file:{tmp_path}/${{N}}", "http://me:${N}@registry:8083")
    assert job.spark == {"spark.driver.extraJavaOptions": "-Dx=${N} ${env:N}"}


def test_a_listed_variable_is_replaced_everywhere_and_reaches_a_remote_driver_unless_it_is_secret(
    load, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job = load(
        top='variables = ["RATE", "N"]',
        model='options = { learning_rate = "${RATE}" }',
        source='path = "/drops"\nformat = "avro"\nschema_registry = "http://me:${N}@registry"',
        checkpoint="${ROOT}",
    )

    assert (job.settings.model.options, job.source.schema_registry) == ({"learning_rate": 0.5}, "http://me:3@registry")
    command = submission(job, ["--master", "yarn", "--deploy-mode", "cluster"], None, ["train"]).command
    assert [each.partition("Env.")[2] for each in command if "appMasterEnv" in each] == [
        "RATE=0.5",
        "ROOT=hdfs://nn/a b",
    ]
