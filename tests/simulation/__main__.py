"""Runs more schedules than the tests do: `make simulate SIMULATE_FLAGS='--schedules 1000000'`."""

import argparse
import time

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("--schedules", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0, help="of the first schedule; each later one has the next")
arguments = parser.parse_args()
if arguments.schedules < 1:
    parser.error("--schedules must be at least 1")

started = time.process_time()
reached = simulate(range(arguments.seed, arguments.seed + arguments.schedules))
for name, count in sorted((getattr(what, "__name__", what), count) for what, count in reached.items()):
    print(f"{count:12,}  {name}")
print(f"{arguments.schedules:,} schedules kept every invariant, in {time.process_time() - started:.1f} CPU seconds.")
