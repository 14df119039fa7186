"""Runs the named benchmarks, or all of them, and writes their tables into the docs."""

import argparse
import importlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import pages
from benchmarks.measuring import IMAGES, chart, describe_machine, local_spark
from benchmarks.small_batches import WARM_UP_BATCHES, warm_up

NAMES = pages.marked(pages.PERFORMANCE)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
parser.add_argument("--rounds", type=int, default=5, help="how many times each side is timed")
parser.add_argument("--trial", action="store_true", help="skip the JVM's warm-up, and leave the docs as they are")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
if options.rounds < 1:
    parser.error("--rounds must be at least 1")

conditions, failed = f"{describe_machine()}; `--rounds {options.rounds}`.", []
print(conditions, flush=True)
with local_spark() as spark:
    if not options.trial:
        print(f"\nWarming the JVM with {WARM_UP_BATCHES} micro-batches", flush=True)
        with tempfile.TemporaryDirectory(prefix="streamfit-bench-") as folder:
            warm_up(spark, Path(folder))
    for name in options.names or NAMES:
        started = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory(prefix="streamfit-bench-") as folder:
                result = importlib.import_module(f"benchmarks.{name}").run(spark, Path(folder), options.rounds)
            print(f"\n{name} took {time.perf_counter() - started:.0f} s", *result.tables, sep="\n\n", flush=True)
            if not options.trial:
                pages.record(name, result, conditions)
        except Exception:  # the others are still worth running
            traceback.print_exc()
            failed.append(name)
chart(IMAGES / "speed.png")
if failed:
    sys.exit(f"These failed, and keep their old figures: {', '.join(failed)}")
