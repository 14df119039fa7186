"""A standalone cluster with one-core executors, and Spark 3.5."""

import gzip
from collections import Counter

import numpy as np
import psutil
import pytest

from tests.integration.harness import REPOSITORY, Job, drop, id_csv, store_at, tallies
from tests.services import fashion
from tests.support import are_gone, wait_until

ONE_GPU_EACH = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}


@pytest.mark.long
def test_two_workers_on_three_executors_train_each_row_once_and_outlive_an_executor(standalone, tmp_path):
    (tmp_path / "model.py").write_text(
        "from tests import models\n\n"
        f"def build():\n    return models.gated_tally({str(tmp_path)!r})\n\n"
        "def spread(frame):\n    return frame.repartition(6)\n"
    )
    sections = {"cluster": {"workers": 2}, "source": {"transform": "model.py:spread"}, "spark": standalone.conf(3)}
    with Job(tmp_path, "model.py:build", **sections) as job:
        drop(job.drops, "a.csv", id_csv(range(600)))
        run = job.start()
        run.wait_for(lambda: store_at(job.checkpoint).head().rows.read == 600)
        assert len(standalone.executors()) == 3

        (tmp_path / "hold").touch()
        drop(job.drops, "b.csv", id_csv(range(600, 1000)))
        waiting, _ = run.wait_for(lambda: len(found := list(tmp_path.glob("waiting-*"))) == 2 and found)
        node = psutil.Process(int(waiting.name.removeprefix("waiting-")))
        standalone.executor_of(node).kill()
        wait_until(lambda: are_gone([node]))
        (tmp_path / "hold").unlink()
        run.wait_for(lambda: store_at(job.checkpoint).head().rows.read == 1000)
        run.process.terminate()
        run.finish()

    assert tallies(job.checkpoint) == Counter(range(1000))


@pytest.mark.long
def test_one_pass_over_fashion_mnist_on_two_gpu_executors_exports_a_good_model(standalone, tmp_path):
    import tensorflow as tf

    sections = {
        "model": {"label": "label", "batch_size": 64},
        "source": {"columns": ["label", "pixels[784]"], "max_files_per_batch": 3},
        "cluster": {"workers": 2},
        "spark": standalone.conf(2, **ONE_GPU_EACH),
    }
    with Job(tmp_path, "tests.models:fashion", **sections) as job:
        pixels, labels = fashion.load("train")
        for number, rows in enumerate(np.split(np.arange(60_000), 6)):
            text = "".join(fashion.csv_lines(pixels[rows], labels[rows], after_label=",|"[number % 2])).encode()
            zipped = number == 5
            drop(job.drops, f"{number}.csv" + ".gz" * zipped, gzip.compress(text, 1) if zipped else text, 1000 + number)

        run = job.start("train", "--until-idle")
        nodes = run.wait_for(lambda: len(found := standalone.nodes()) == 6 and found)
        devices = Counter(node.environ()["CUDA_VISIBLE_DEVICES"] for node in nodes)
        run.finish()
        job.run("export", "saved")

        assert devices == {"0": 3, "1": 3}  # a supervisor, a template and a program on each
        assert job.status()["rows"] == {"read": 60_000, "trained": 60_000, "rejected": 0, "skipped": 0, "waiting": 0}

    pixels, labels = fashion.load("t10k")
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    scores = saved.serve(pixels.astype("float32"))
    assert np.mean(np.argmax(scores, axis=1) == labels) >= 0.80


@pytest.mark.long
def test_three_workers_are_refused_where_there_are_two_gpus(standalone, tmp_path):
    sections = {"cluster": {"workers": 3, "start_timeout": "10s"}, "spark": standalone.conf(3, **ONE_GPU_EACH)}
    with Job(tmp_path, **sections) as job:
        output = job.run("train", expect=2)

    assert "3 workers need 3 task slots" in output
    assert "A slot needs a GPU" in output
    assert not standalone.nodes()


def test_spark_3_5_trains_through_a_transform_and_resumes_under_its_spark_submit(tmp_path):
    python = REPOSITORY / ".venv-spark35" / "bin" / "python"
    if not python.exists():
        pytest.fail("Spark 3.5's environment is missing. `make test` creates it.")
    (tmp_path / "prepare.py").write_text(
        "import pyspark\n\ndef prepare(frame):\n"
        "    assert pyspark.__version__.startswith('3.5.')\n"
        "    return frame.withColumn('id', frame.id * 2)\n"
    )
    with Job(tmp_path, python=python, cluster={"workers": 2}, source={"transform": "prepare.py:prepare"}) as job:
        drop(job.drops, "a.csv", id_csv(range(100)))
        job.run("train", "--until-idle")
        drop(job.drops, "b.csv", id_csv(range(1, 200, 2)))
        job.change(source={"transform": None}, cluster={"workers": 1})
        job.start("submit", "--until-idle", environment={"XDG_CACHE_HOME": str(tmp_path / "cache")}).finish()

    assert tallies(job.checkpoint) == Counter(range(200))
