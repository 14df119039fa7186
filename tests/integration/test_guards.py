"""A run that meets a hopeless model, a metric that is not finite, a full disk and a renamed field."""

import resource

import pytest

import streamfit
from tests import models
from tests.integration.harness import await_rows, drop, examples, json_lines, node_processes, scrape, store_at
from tests.support import wait_until


def with_a_broken_metric():
    import keras

    def root_error(label, output):
        return keras.ops.sqrt(output - label)

    model = models.network()
    model.compile("adam", "mse", metrics=[root_error])
    return model


@pytest.mark.long
def test_each_fault_is_named_and_no_input_is_used_up(make_trainer, drops, checkpoint, tmp_path, caplog):
    def metric(name):
        trainer.await_termination(timeout=0)
        return scrape(trainer.metrics_url).get(f"streamfit_{name}")

    x, y = examples(2400, 0)
    lines = json_lines(x, y + 3e6)
    gate = {"publish": tmp_path / "served", "publish_metric": "root_error"}
    trainer = make_trainer(with_a_broken_metric, batch_size=2, staging_memory="1KB", **gate)
    trainer.attach(source={"path": drops, "format": "json"}, trigger="100ms")
    ((_, program),) = node_processes(trainer)
    program.rlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    drop(drops, "a.json", lines)
    wait_until(lambda: metric("retries_total{storage}"))
    assert metric("state{recovering}") == 1
    await_rows(trainer, 2400)
    (complaint,) = [each.message for each in caplog.records if "Trying again" in each.message]
    assert complaint.startswith("The spill directory /")
    assert complaint.count("\n") == metric("retries_total{cluster}") + 1 == 1

    wait_until(lambda: metric("worse_than_baseline"))
    assert metric("baseline_loss") == pytest.approx(y.var(), rel=0.05)
    assert "far worse than predicting the label's running mean for 1,200 steps: its loss is 9e+12" in caplog.text

    wait_until(lambda: metric("publishes_total{refused}"))
    assert "Commit 1 is not published: its root_error is not finite" in caplog.text

    drop(backlog := tmp_path, "late/a.json", lines, modified=2e9)
    drop(backlog, "late/b.json", lines.replace('"x"', '"features"'), modified=2e9 + 1)
    (backlog / "late").rename(drops / "late")  # both in one batch
    with pytest.raises(streamfit.InputError, match=r"`max_reject_fraction`.*2,400 missing_.*b\.json"):
        trainer.await_termination(timeout=120)
    assert store_at(checkpoint).head().rows.read == 2400

    trainer = make_trainer(with_a_broken_metric, batch_size=2, max_reject_fraction=1)
    trainer.attach(source={"path": drops, "format": "json"}, until_idle=True)
    assert await_rows(trainer, 7200)["rows"]["rejected"] == 2400
