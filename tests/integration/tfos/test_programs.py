"""Programs that import `tensorflowonspark`, under spark-submit on two one-core executors, with HDFS."""

import json
import os
import re
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

from streamfit.serving.predict.bundle import Bundle
from streamfit_connectors.filesystems.locations import open_folder
from tests.integration.harness import REPOSITORY, Run, drop, spark_submit
from tests.services import fashion

EXAMPLES = REPOSITORY / "examples" / "tfos"
HERE = Path(__file__).parent
ROWS = 6001
BARRIER_CHECK = "spark.scheduler.barrier.maxConcurrentTasksCheck"
TOO_MANY = """
from pyspark import SparkContext
from tensorflowonspark import TFParallel

try:
    TFParallel.run(SparkContext.getOrCreate(), print, None, 3)
except Exception as error:
    print(error)
"""
ENDED = "The program has ended."


class Application:
    def __init__(self, folder, conf):
        self.environment = {"STREAMFIT_TOKEN": uuid.uuid4().hex, "PYTHONPATH": str(folder / "tfspark.zip")}
        Run([sys.executable, "-m", "streamfit", "tfspark-zip", "tfspark.zip"], folder).finish()
        os.mkfifo(folder / "programs")
        self._programs = os.open(folder / "programs", os.O_RDWR)
        command = ["--py-files", "tfspark.zip", HERE / "submitted.py", "programs"]
        self.run = spark_submit(command, folder, conf, self.environment | {"PYTHONPATH": ""})

    def start(self, program, **options):
        self._seen = len(self.run.output)
        arguments = [str(program), *(f"--{name}={value}" for name, value in options.items())]
        os.write(self._programs, json.dumps(arguments).encode() + b"\n")
        return self

    def await_output(self, pattern):
        return self.run.wait_for(lambda: re.search(pattern, self.run.output[self._seen :]), timeout=240)

    def finish(self):
        return self.await_output(ENDED).string

    def close(self):
        os.close(self._programs)
        try:
            self.run.process.wait(30)
        finally:
            self.run.process.terminate()


@pytest.fixture(scope="module")
def application(standalone, tmp_path_factory):
    check = {f"{BARRIER_CHECK}.maxFailures": 2, f"{BARRIER_CHECK}.interval": "1s"}
    made = Application(tmp_path_factory.mktemp("submitted"), standalone.conf(2, **check))
    yield made
    made.close()


@pytest.fixture(scope="module")
def home(spark, hdfs):
    return open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext)


@pytest.fixture(scope="module")
def data(application, home):
    application.start(EXAMPLES / "prepare.py", source=fashion.folder(), rows=ROWS, output=f"{home.uri}/data").finish()
    return f"{home.uri}/data"


@pytest.fixture(scope="module")
def trained(application, home, data):
    application.start(EXAMPLES / "synchronous.py", input="csv", data=data, export_dir=f"{home.uri}/csv").finish()
    return f"{home.uri}/csv"


def accuracy(spark, location, scratch):
    import tensorflow as tf

    Bundle.read(open_folder(location, spark.sparkContext)).unpack(scratch)
    model = tf.saved_model.load(str(scratch))
    pixels, labels = fashion.load("t10k")
    (scores,) = model.signatures["serving_default"](tf.constant(pixels, tf.float32)).values()
    return np.mean(np.argmax(scores, axis=1) == labels)


def csv_text(part, rows):
    pixels, labels = fashion.load(part)
    return "".join(fashion.csv_lines(pixels[rows], labels[rows]))


def test_squares_come_back_in_order(application):
    assert f"Squares: {[number**2 for number in range(1000)]}" in application.start(HERE / "squares.py").finish()


def test_more_parallel_copies_than_slots_fail_when_sparks_barrier_check_would(application, tmp_path):
    (tmp_path / "too_many.py").write_text(TOO_MANY)

    output = application.start(tmp_path / "too_many.py").finish()

    assert re.search(rf"need 3 task slots.* after 2s \({BARRIER_CHECK}.*Lower `num_executors`", output)


@pytest.mark.long
def test_synchronous_training_from_zipped_csv_rdds(spark, trained, tmp_path):
    assert accuracy(spark, trained, tmp_path) > 0.7


@pytest.mark.parametrize("source", ["tfrecords", "tensorflow"])
@pytest.mark.long
def test_the_same_model_from_tfrecords_fed_by_spark_or_read_by_tf_keras(
    spark, application, home, data, tmp_path, source
):
    options = {"input": source, "data": data, "export_dir": f"{home.uri}/{source}", "steps_per_epoch": 90}
    application.start(EXAMPLES / "synchronous.py", **options).finish()

    assert accuracy(spark, options["export_dir"], tmp_path) > 0.7


@pytest.mark.long
def test_a_text_file_stream_trains_through_a_parameter_server_and_resumes_from_hdfs(
    application, standalone, home, drops, tmp_path
):
    import tensorflow as tf

    for steps in (40, 80):  # each run has rows for 50, so the second must go on from the first
        options = {"drops": drops, "model_dir": f"{home.uri}/ps", "steps": steps}
        application.start(EXAMPLES / "streaming_training.py", **options).await_output("Streaming")
        drop(drops, f"{steps}.csv", csv_text("train", slice(100 * steps, 100 * steps + 50 * 64)))
        application.finish()

    for name in home.names("ps"):
        (tmp_path / name).write_bytes(home.read(f"ps/{name}"))
    saved = tf.train.load_checkpoint(tf.train.latest_checkpoint(tmp_path))
    pixels, labels = fashion.load("t10k")
    guesses = np.argmax(pixels / 255 @ saved.get_tensor("weights") + saved.get_tensor("bias"), axis=1)
    assert saved.get_tensor("global_step") in (80, 81, 82)
    assert np.mean(guesses == labels) > 0.65
    assert "The weights are on /job:ps/task:0" in standalone.executor_logs()


@pytest.mark.long
def test_streaming_inference_saves_text_files_until_it_is_stopped_from_outside(application, trained, drops, tmp_path):
    options = {"drops": drops, "export_dir": trained, "output": tmp_path / "out" / "batch"}
    address = application.start(EXAMPLES / "streaming_inference.py", **options).await_output(r"\.py (\S+) (\d+)\n")
    stop = [sys.executable, EXAMPLES / "stop_streaming.py", *address.groups()]

    def written():
        return [line.split(",") for file in tmp_path.glob("out/*/part-*") for line in file.read_text().split()]

    drop(drops, "a.csv", csv_text("t10k", slice(500)))
    application.run.wait_for(lambda: len(written()) >= 500)
    guessing = application.environment | {"STREAMFIT_TOKEN": "x" * 32}
    assert "another STREAMFIT_TOKEN" in Run(stop, tmp_path, guessing).finish(expect=1)
    Run(stop, tmp_path, application.environment).finish()
    application.finish()

    assert [int(label) for label, _ in written()] == fashion.load("t10k")[1][:500].tolist()
    assert np.mean([label == guess for label, guess in written()]) > 0.7


@pytest.mark.long
def test_an_estimator_recovers_a_linear_function_and_its_model_applies_it(application, home):
    output = application.start(EXAMPLES / "linear_pipeline.py", export_dir=f"{home.uri}/linear").finish()

    assert "Weights: 3.140 1.618" in output
