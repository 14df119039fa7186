import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamfit_connectors

HELP = "from streamfit.cli.main import app; app(['--help'], standalone_mode=False)"


@pytest.mark.parametrize("code", ["from streamfit import *", HELP], ids=["import", "help"])
def test_neither_tensorflow_nor_spark_is_loaded(code):
    report = "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", f"{code}; {report}"], capture_output=True, text=True, check=True)

    assert not {"tensorflow", "keras", "pyspark"} & set(loaded.stdout.split())


def test_the_connectors_import_nothing_from_the_service():
    files = list(Path(streamfit_connectors.__file__).parent.rglob("*.py"))
    importing = re.compile(r"^\s*(from|import) streamfit\b", re.MULTILINE)

    assert files
    assert not [file for file in files if importing.search(file.read_text())]
