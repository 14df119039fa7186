"""Runs each program that is named in a named pipe, all in one Spark application, as starting executors is slow."""

import json
import runpy
import sys
from pathlib import Path

for line in Path(sys.argv[1]).open():  # noqa: SIM115
    sys.argv = json.loads(line)
    runpy.run_path(sys.argv[0], run_name="__main__")
    print("The program has ended.", flush=True)
