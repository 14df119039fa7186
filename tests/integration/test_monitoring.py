"""One real run, seen by a real Prometheus, the dashboard's queries, TensorBoard's reader and a browser."""

import json
import math
import os
import re
import runpy
import shutil
import subprocess
import threading
import urllib.error
import urllib.request

import pytest

import streamfit
from streamfit.cli.targets import targets
from streamfit.engine.policies import comparison
from tests.integration.harness import REPOSITORY, Job, await_rows, examples, node_processes
from tests.services.prometheus import Prometheus, program
from tests.support import wait_until

DEPLOY = REPOSITORY / "deploy"
MARKUP = b"<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"


def with_ids():
    """A classifier with an id table, for that table's panels."""
    import keras

    x = keras.Input((3,), name="x")
    effects = streamfit.layers.IdEmbedding(1, 16, combiner="sum")(keras.ops.cast(x, "int64"))
    model = keras.Model(x, keras.ops.sigmoid(keras.layers.Dense(1)(x) + effects))
    model.compile(keras.optimizers.SGD(0.3), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


@pytest.fixture(scope="module")
def run(spark, kafka, tmp_path_factory):
    def produce():
        for seed in range(10**9):
            x, y = examples(200, seed)
            events = [{"id": f"{seed}-{row}", "x": each} for row, each in enumerate(x.tolist())]
            kafka.produce(topic, [*(json.dumps(each).encode() for each in events), MARKUP, b'{"id": "none"}'])
            kafka.produce(clicks, [json.dumps({"id": f"{seed}-{row}"}).encode() for row in (y > 0).nonzero()[0]])
            if finished.wait(0.5):
                return

    folder, topic, finished = tmp_path_factory.mktemp("watched"), kafka.create_topic(), threading.Event()
    clicks = kafka.create_topic()
    producer = threading.Thread(target=produce)
    producer.start()
    paths = {"checkpoint": folder / "checkpoint", "publish": folder / "served", "metrics_tensorboard": folder / "board"}
    settings = {"label": "y", "xla": False, "metrics_port": 0, "challengers": {"twin": {}}}
    try:
        with pytest.MonkeyPatch.context() as patch, streamfit.Trainer(spark, with_ids, **settings, **paths) as trainer:
            patch.setattr(comparison, "FEWEST_BLOCKS", 2)
            source = {"bootstrap_servers": kafka.address, "topics": [topic], "format": "json"}
            trainer.attach(source=source, labels={"topics": [clicks], "key": "id", "window": "5s", "default": 0})
            wait_until(lambda: trainer.await_termination(timeout=0) or trainer.status()["scores"])
            yield trainer, folder
            trainer._service.stop(is_forced=True)  # spares the last export
    finally:
        finished.set()
        producer.join()


def get(trainer, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(trainer.metrics_url.removesuffix("/metrics") + path, timeout=10) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_every_query_of_the_dashboard_has_data_in_a_prometheus_that_found_the_driver_itself(run, tmp_path):
    def unanswered():
        answers = {query: prometheus.ask("query", query=query)["result"] for query in queries}
        return [
            query for query in queries if not any(math.isfinite(float(each["value"][1])) for each in answers[query])
        ]

    _, folder = run
    shutil.copytree(DEPLOY / "prometheus", home := tmp_path / "prometheus")
    config = home / "prometheus.yml"
    config.write_text(config.read_text().replace("15s", "500ms").replace("1m", "1s"))
    (home / "targets").mkdir()
    targets([Job(folder).file], home / "targets" / "streamfit.json", watch=False)
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries = [query for query in queries if "catch_up" not in query]  # a live job has none: see `life.py`
    queries = [query.replace("$job", folder.name).replace("$__rate_interval", "1m") for query in queries]

    with Prometheus(config) as prometheus:
        try:
            wait_until(lambda: not unanswered())
        finally:
            assert unanswered() == []
        assert prometheus.ask("label/job/values", **{"match[]": "streamfit_state"}) == [folder.name]
        (group,) = prometheus.ask("rules")["groups"]

    assert len(queries) > 20
    assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}


def test_promtool_accepts_the_metrics(run):
    subprocess.run([program("promtool"), "check", "metrics"], input=get(run[0], "/metrics")[1], check=True)


def test_every_alert_has_a_promtool_test_and_passes_it():
    home = DEPLOY / "prometheus"
    alerts = re.findall(r"- alert: (\w+)", (home / "alerts.yml").read_text())

    assert set(re.findall(r"alertname: (\w+)", (home / "alerts.test.yml").read_text())) == set(alerts)
    subprocess.run([program("promtool"), "test", "rules", "alerts.test.yml"], cwd=home, check=True)


def test_the_dashboard_is_what_its_generator_writes():
    generator = runpy.run_path(str(DEPLOY / "grafana" / "generate.py"))

    assert generator["FILE"].read_text() == generator["generate"]()


def test_tensorboard_can_read_the_scalars(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer, folder = run
    status = wait_until(lambda: (now := trainer.status())["batches"] > 1 and now)
    await_rows(trainer, status["rows"]["read"] + 1)

    points = {each.step: each.value for each in EventAccumulator(str(folder / "board")).Reload().Scalars("auc/batch")}
    assert points[status["rows"]["read"]] == pytest.approx(status["scores"]["auc"])


def test_the_page_draws_live_charts_needs_nothing_outside_and_keeps_records_as_text(run):
    from playwright.sync_api import expect, sync_playwright

    home = run[0].metrics_url.removesuffix("metrics")
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or name it in CHROMIUM."
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        page.goto(home)

        expect(page.locator("#rejects tbody tr", has_text="malformed").first).to_contain_text(MARKUP.decode())
        expect(page.locator("#rejects tbody")).to_contain_text("missing_value")
        expect(page.locator("#facts")).to_contain_text("1 of 1")
        expect(page.locator("#facts")).to_contain_text(re.compile(r"Waiting[\d,]+Labelled: y[\d.]+%"))
        expect(page.locator("svg path[d*=L]")).to_have_count(4)
        newest = page.locator("#commits tbody td").first
        expect(newest).not_to_have_text(newest.inner_text())

        assert (page.title(), page.locator("img").count(), errors) == ("streamfit", 0, [])
    assert all(url.startswith(home) for url in requests)


def test_a_run_that_is_healing_is_healthy_and_not_ready(run):
    trainer, _ = run
    assert [get(trainer, path)[0] for path in ("/healthz", "/readyz", "/../metrics")] == [200, 200, 404]

    node_processes(trainer)[0][1].kill()

    wait_until(lambda: get(trainer, "/readyz")[0] == 503)
    assert get(trainer, "/healthz")[0] == 200
    wait_until(lambda: get(trainer, "/readyz")[0] == 200)
    assert trainer._service.workers.models["model"].signature, "it was ready before the new node had built the model"
