"""Runs the named benchmarks, or all of them: `python -m benchmarks [NAME ...] [--rounds N]`."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.measuring import IMAGES, chart, describe_machine, local_spark
from benchmarks.small_batches import warm_up

NAMES = ("csv_drops", "parquet_images", "clicks", "small_batches", "scaling", "tables", "recovery")
NAMES += ("snapshots", "driver_memory", "tfos_feed", "scoring", "flights", "drift")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
parser.add_argument("--rounds", type=int, default=5, help="how many times each side is timed")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")

print(describe_machine(), flush=True)
with local_spark() as spark:
    with tempfile.TemporaryDirectory(prefix="streamfit-bench-") as folder:
        warm_up(spark, Path(folder))
    for name in options.names or NAMES:
        with tempfile.TemporaryDirectory(prefix="streamfit-bench-") as folder:
            importlib.import_module(f"benchmarks.{name}").run(spark, Path(folder), options.rounds)
chart(IMAGES / "speed.png")
