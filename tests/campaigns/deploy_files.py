"""`make deploy-check`: holds the files in deploy/ against their schemas and their own tools. None of them is run."""

import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import yaml
from cloudcoil.models.prometheus_operator.v1 import PodMonitor
from kubeflow_spark_api.models import SparkV1beta2SparkApplication

DEPLOY = Path(__file__).parents[2] / "deploy"
CUSTOM = {"SparkApplication": SparkV1beta2SparkApplication, "PodMonitor": PodMonitor}
TOOLS = [
    ["docker-compose", "--file", "compose/compose.yaml", "config", "--quiet"],
    ["hadolint", "kubernetes/Dockerfile"],
    ["shellcheck", "kubernetes/entrypoint.sh"],
    ["systemd-analyze", "verify", "systemd/streamfit@.service"],
]


def unknown_keys(written, understood, place=""):
    """The models pass over keys that they do not know."""
    if isinstance(written, list):
        for pair in zip(written, understood, strict=True):
            yield from unknown_keys(*pair, place)
    elif isinstance(written, dict):
        for key, value in written.items():
            yield from (
                unknown_keys(value, understood[key], f"{place}.{key}") if key in understood else [f"{place}.{key}"]
            )


def main():
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml")):
        for document in yaml.safe_load_all(file.read_text()):
            if model := CUSTOM.get(document["kind"]):
                if unknown := list(unknown_keys(document, model.model_validate(document).model_dump(by_alias=True))):
                    sys.exit(f"{file.name} has unknown keys: {unknown}")
            else:
                kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
            print(f"{document['kind']} fits its schema")
    if absent := [name for name, *_ in TOOLS if not shutil.which(name)]:
        sys.exit(f"Install {', '.join(absent)}, and put them on the path.")
    for command in TOOLS:
        subprocess.run(command, cwd=DEPLOY, check=True)
        print(f"{command[0]} has no complaint")


if __name__ == "__main__":
    main()
