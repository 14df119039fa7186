"""What a batch of 1,000 clicks costs as its embedding grows, and what its commits write."""

from functools import partial
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession

from benchmarks import clicks
from benchmarks.measuring import spread
from benchmarks.pages import Result, table
from benchmarks.sides import Feed, with_streamfit
from streamfit.store.deltas import KINDS
from streamfit.store.manifest import Manifest

ROWS = 1000
_FILES_AT_ONCE = 8


def one_cycle(feed: Feed, file: Path) -> list[Manifest]:
    """From a full checkpoint to the next, with both."""
    commits: list[Manifest] = []
    while len(fulls := [index for index, each in enumerate(commits) if len(each.parts) == len(KINDS)]) < 2:
        commits += (each.manifest for each in feed([file] * _FILES_AT_ONCE))
    return commits[fulls[0] : fulls[1] + 1]


def written_by(commit: Manifest) -> int:
    return sum(part.size for part in commit.parts.values() if part.file.startswith(f"parts/{commit.sequence:012}"))


def run(spark: SparkSession, folder: Path, _: int) -> Result:
    (file := folder / "rows.json").write_bytes(b"\n".join(clicks.events(ROWS)))
    lines = []
    for bits in (18, 20, 22):
        build = partial(clicks.build, 1 << bits)
        with with_streamfit(spark, folder / str(bits), build, {"format": "json"}, label="clicked") as feed:
            commits = one_cycle(feed, file)
        times = 1000 * np.diff([each.time for each in commits])
        full, mean = written_by(commits[0]), np.mean([written_by(each) for each in commits[1:]])
        cells = (len(times), f"{times.mean():.0f}", spread(times.tolist()), f"{full / 2**20:.0f}", f"{full / mean:.0f}")
        lines.append([f"2^{bits}", *cells])
    header = ["Table rows", "Batches in a cycle", "Mean ms a batch", "Median (range)", "Full commit, MB"]
    return Result([table([*header, "Times fewer bytes"], lines)])
