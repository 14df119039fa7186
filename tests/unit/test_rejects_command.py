import json
import logging
import os

import pytest
from typer.testing import CliRunner

from streamfit import ConfigError
from streamfit.cli.main import app
from streamfit_connectors.filesystems.local import LocalFolder
from tests.integration.harness import Job
from tests.unit.store.support import train, writer_of


def reject(origin, cause="bad_value", **more):
    return {"origin": origin, "cause": cause, "reason": f"why {origin}", "record": "1,x", "count": 1} | more


def commit(writer, *rejects):
    causes = dict(writer.head.causes)
    for each in rejects:
        causes[each["cause"]] = causes.get(each["cause"], 0) + each["count"]
    writer.head = writer.head.model_copy(update={"causes": causes})
    return train(writer, rejects=rejects)


@pytest.fixture
def root(tmp_path):
    return LocalFolder(tmp_path / "checkpoint")


@pytest.fixture
def run(tmp_path, monkeypatch):
    logger = logging.getLogger("streamfit")
    for name in ("handlers", "propagate", "level"):  # the command sets these for its process
        monkeypatch.setattr(logger, name, getattr(logger, name))
    job = Job(tmp_path)
    return lambda *options: CliRunner().invoke(app, ["rejects", str(job.file), *options], catch_exceptions=False)


def origins(result):
    return [each["origin"] for each in json.loads(result.stdout)["rejects"]]


def test_each_cause_has_its_total_and_its_newest_examples(root, run):
    assert "Nothing has been committed" in run().stdout
    commit(writer := writer_of(root))
    assert run().stdout == "No record has been rejected.\n"
    commit(writer, reject("a"), reject("b", "malformed", count=1200))
    commit(writer, reject("c"))

    assert run("--limit", "1").stdout.splitlines() == [
        "malformed: 1,200 in all",
        "  commit 2, b: why b (1,200 records)",
        "    1,x",
        "bad_value: 2 in all",
        "  commit 3, c: why c",
        "    1,x",
        "  and 1 more, which a higher --limit shows",
    ]
    assert json.loads(run("--json", "--cause", "malformed").stdout) == {
        "commit": 3,
        "causes": {"malformed": 1200},
        "rejects": [{"commit": 2, **reject("b", "malformed", count=1200)}],
    }


def test_the_list_can_be_narrowed(root, run):
    writer = writer_of(root)
    for name in ("a.csv", "b.csv", "c.csv"):
        commit(writer, reject(name))

    assert origins(run("--json")) == ["c.csv", "b.csv", "a.csv"]
    assert origins(run("--json", "--since", "2")) == ["c.csv", "b.csv"]
    assert origins(run("--json", "--commit", "2")) == ["b.csv"]
    assert origins(run("--json", "--origin", "a.c")) == ["a.csv"]
    with pytest.raises(ConfigError, match=r"no cause 'bad'.*bad_value"):
        run("--cause", "bad")


def test_users_text_cannot_drive_the_terminal_or_forge_a_line(root, run):
    text = "\x1b]0;title\x07\x9b2J\r\nmalformed: 0 in all"
    commit(writer_of(root), reject(text, record=text))

    assert [line.isprintable() for line in run().stdout.split("\n")[:-1]] == [True] * 3
    assert run("--json").stdout.replace("\n", "").isprintable()
    assert origins(run("--json")) == [text]


def test_only_real_commits_count_even_once_their_manifests_are_gone(root, run):
    def leave(sequence, epoch):
        root.create(name := f"rejects/{sequence:012}-{epoch}-ffffffff.jsonl", json.dumps(reject("failed")).encode())
        os.utime(root.local_path(name), (0, 0))

    old, writer = writer_of(root), writer_of(root, keep=1)
    for rejects in ([reject("1")], [], [reject("3")], [], [reject("5")], []):
        commit(writer, *rejects)
    assert writer.store.sequences() == [5, 6]
    for sequence in (1, 2):
        leave(sequence, old.epoch)
    for sequence in (3, 5, 6, 7):
        leave(sequence, writer.epoch)

    assert origins(run("--json")) == ["5", "3", "1"]


def test_a_damaged_line_is_named_and_the_rest_are_listed(root, run):
    file = root.local_path(commit(writer_of(root), reject("a")).rejects)
    file.write_bytes(b"\xff{\n" + file.read_bytes())

    result = run("--json")

    assert origins(result) == ["a"]
    assert "Line 1 of" in result.stderr
