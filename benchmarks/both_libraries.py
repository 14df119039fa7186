"""Submits one program to a standalone cluster, on streamfit or on TensorFlowOnSpark 2.2.5 itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from streamfit.tfos.alias import write_alias
from tests.integration.harness import REPOSITORY, spark_submit
from tests.services import Standalone

PROGRAMS = Path(__file__).with_name("programs")
TFOS_PYTHON = REPOSITORY / ".venv-tfos" / "bin" / "python"


@contextmanager
def submitted(
    program: str, file: Path, cluster: Standalone, folder: Path, *, original: bool, executors: int = 2
) -> Iterator[Callable[[], None]]:
    """Gives a function that has the program train one epoch, and waits for it. See programs/epochs.py."""
    conf = cluster.conf(executors) | {"spark.executor.memory": "2g", "spark.executor.extraJavaOptions": ""}
    command = [PROGRAMS / program, str(file), str(order := folder / "order")]
    if original:
        if not TFOS_PYTHON.exists():
            raise FileNotFoundError("TensorFlowOnSpark's environment is missing. `make bench` creates it.")
        environment = {"PYSPARK_PYTHON": str(TFOS_PYTHON), "TFOS_SERVER_HOST": "127.0.0.1"}
    else:
        write_alias(folder / "tfspark.zip")
        command, environment = ["--py-files", "tfspark.zip", *command], {}
    submission = spark_submit(command, folder, conf, environment)

    def give(word: str) -> None:
        (draft := folder / "draft").write_text(word)
        draft.rename(order)

    def epoch() -> None:
        give("train")
        deadline = time.monotonic() + 600
        while order.exists():
            if submission.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{program} did not finish its epoch:\n{submission.output}")
            time.sleep(0.01)

    try:
        yield epoch
        give("stop")
        submission.finish()
    finally:
        submission.process.kill()
