"""`init` learns a job's columns from a topic."""

import json

import pytest

from streamfit import InputError
from streamfit.cli.init.scaffold import write_job
from streamfit.config.job import load_job


@pytest.mark.parametrize(
    ("spell", "label", "form", "names"),
    [
        (lambda word, y: json.dumps({"user": {"name": word}, "y": y}), "y", "json", ["user.name"]),
        (lambda word, y: f"{word};{y}", "c2", "csv", ["c1"]),
    ],
)
def test_the_job_reads_the_topic_that_was_sampled(kafka, tmp_path, spell, label, form, names):
    topic = kafka.create_topic(partitions=3)
    for partition, y in enumerate(("cat", "dog")):
        kafka.produce(topic, [None, *(spell("ab"[row % 2], y).encode() for row in range(700))], partition)

    remarks = write_job(f"kafka://{kafka.address}/{topic}", label, tmp_path)

    job = load_job(tmp_path / "job.toml")
    assert (job.source.topics, job.source.format, list(job.settings.features)) == ((topic,), form, names)
    assert job.settings.model.classes == {label: ("cat", "dog")}
    assert "The job reads all 1,400 records of the sample." in remarks


def test_a_topic_with_no_messages_is_named(kafka, tmp_path):
    with pytest.raises(InputError, match="The topic absent does not exist, or has no messages"):
        write_job(f"kafka://{kafka.address}/absent", "y", tmp_path)
