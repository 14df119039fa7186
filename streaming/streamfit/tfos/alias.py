"""The archive that supplies the name `tensorflowonspark`, which the wheel does not claim."""

from __future__ import annotations

import zipfile
from pathlib import Path

MODULES = (
    "TFCluster",
    "TFManager",
    "TFNode",
    "TFParallel",
    "TFSparkNode",
    "compat",
    "dfutil",
    "gpu_info",
    "marker",
    "pipeline",
    "reservation",
    "util",
)
_PACKAGE = '''\
"""TensorFlowOnSpark's name for streamfit.tfos."""

import logging

from streamfit.tfos import __version__

# Programs count on this import to show their own INFO messages.
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
'''
_MODULE = 'import importlib\nimport sys\n\nsys.modules[__name__] = importlib.import_module("streamfit.tfos.{}")\n'


def write_alias(file: Path) -> None:
    sources = {"__init__": _PACKAGE} | {name: _MODULE.format(name) for name in MODULES}
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in sources.items():
            archive.writestr(f"tensorflowonspark/{name}.py", text)
