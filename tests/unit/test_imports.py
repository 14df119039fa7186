import subprocess
import sys

import pytest

HELP = "from streamfit.cli.main import app; app(['--help'], standalone_mode=False)"


@pytest.mark.parametrize("code", ["from streamfit import *", HELP], ids=["import", "help"])
def test_neither_tensorflow_nor_spark_is_loaded(code):
    report = "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", f"{code}; {report}"], capture_output=True, text=True, check=True)

    assert not {"tensorflow", "keras", "pyspark"} & set(loaded.stdout.split())
