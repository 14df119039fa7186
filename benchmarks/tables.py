"""What a batch of 1,000 clicks costs as its embedding grows, and what its commits write."""

import time
from functools import partial
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks import clicks
from benchmarks.measuring import spread
from benchmarks.sides import with_streamfit
from streamfit.checkpoints import deltas

ROWS = 1000


def run(spark: SparkSession, folder: Path, rounds: int) -> None:
    (file := folder / "rows.json").write_bytes(b"\n".join(clicks.events(ROWS)))
    lines = []
    for bits in (18, 20, 22):
        build = partial(clicks.build, 1 << bits)
        with with_streamfit(spark, folder / str(bits), build, {"format": "json"}, label="clicked") as feed:
            full = sum(part.size for part in feed([file, file])[0].manifest.parts.values())
            times, sizes = [], []
            for _ in range(rounds):
                started = time.perf_counter()
                batches = feed([file] * 10)
                times.append(100 * (time.perf_counter() - started))
                for head in (each.manifest for each in batches):
                    own = [part for part in head.parts.values() if part.file.startswith(f"parts/{head.sequence:012}")]
                    sizes += [sum(part.size for part in own)] if len(head.parts) > len(deltas.KINDS) else []
        delta = sum(sizes) / len(sizes)
        cycle = min(-(-deltas.MOST_BYTES_PER_FULL * full // delta), deltas.MOST_DELTAS)
        saving = full * (cycle + 1) / (full + cycle * delta)
        lines.append(f"| 2^{bits} | {spread(times)} | {full / 2**20:.0f} | {delta / 2**20:.1f} | {saving:.0f} |")
    print("\n| Table rows | ms a batch: median (range) | Full, MB | Delta, MB | Times fewer bytes over a cycle |")
    print("|---|---|---|---|---|", *lines, sep="\n", flush=True)
