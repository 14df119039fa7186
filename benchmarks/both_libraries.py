"""Submits one program to a standalone cluster, on streamfit or on TensorFlowOnSpark 2.2.5 itself."""

import json
import re
from pathlib import Path

from streamfit.tfos.alias import write_alias
from tests.integration.harness import REPOSITORY, spark_submit
from tests.services import Standalone

PROGRAMS = Path(__file__).with_name("programs")
TFOS_PYTHON = REPOSITORY / ".venv-tfos" / "bin" / "python"


def seconds_of(
    program: str, arguments: list[object], cluster: Standalone, folder: Path, *, original: bool, executors: int = 2
) -> list[float]:
    conf = cluster.conf(executors) | {"spark.executor.memory": "2g", "spark.executor.extraJavaOptions": ""}
    command = [PROGRAMS / program, *map(str, arguments)]
    if original:
        if not TFOS_PYTHON.exists():
            raise SystemExit("TensorFlowOnSpark's environment is missing. `make bench` creates it.")
        environment = {"PYSPARK_PYTHON": str(TFOS_PYTHON), "TFOS_SERVER_HOST": "127.0.0.1"}
    else:
        write_alias(folder / "tfspark.zip")
        command, environment = ["--py-files", "tfspark.zip", *command], {}
    output = spark_submit(command, folder, conf, environment).finish(timeout=1800)
    return json.loads(re.findall(r"Seconds: (.*)", output)[0])
