"""`init` and then `train`, with no tuning, on real streams, beside the best of twelve settings of Vowpal Wabbit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks import rival
from benchmarks.pages import Result, table
from benchmarks.streams import RETAIL, STREAMS, Late, Stream, retail


def streamfit(*arguments: object) -> str:
    command = [sys.executable, "-m", "streamfit", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _take_apart(late: Late, folder: Path) -> None:
    """Puts the two streams in the sample's place. The model's features stay those that `init` has chosen."""
    shutil.rmtree(folder / "drops")
    for name, rows in (("drops", late.events), ("labels", late.labels)):
        (folder / name).mkdir()
        rows.to_csv(folder / name / "all.csv", index=False)
    job = (folder / "job.toml").read_text().replace("[features]", '[features]\nkey = "ignore"\ntime = "ignore"', 1)
    labels = f'[labels]\npath = "labels"\nkey = "key"\ntime = "time"\nwindow = {late.window.total_seconds()}\n'
    (folder / "job.toml").write_text(f"{job}\n{labels}")


def our_scores(stream: Stream, folder: Path) -> dict[str, float]:
    stream.rows.to_csv(sample := folder / "sample.csv", index=False)
    print(streamfit("init", sample, "--label", "y", "--into", folder), flush=True)
    if stream.late:
        _take_apart(stream.late, folder)
    streamfit("train", folder / "job.toml", "--until-idle")
    status = json.loads(streamfit("status", folder / "job.toml", "--json"))
    if not 0 <= len(stream.rows) - status["rows"]["trained"] <= status["rows"]["waiting"]:
        raise RuntimeError(f"Not every row was trained: {status['rows']}")
    return status["overall_scores"]


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    rows, wins = [], 0
    for number, (name, load) in enumerate(STREAMS.items()):
        if load is retail and RETAIL not in os.environ:
            rows.append([name, "", f"Not run: set `{RETAIL}`", *[""] * 4])
            continue
        stream = load()
        (own := folder / str(number)).mkdir()
        scores, theirs = our_scores(stream, own), rival.losses(stream, own)
        measure, best = "log_loss" if "log_loss" in scores else "mse", min(theirs, key=theirs.__getitem__)
        ratio = scores[measure] / theirs[best]
        wins += ratio < 1
        losses = [f"{each:#.4g}" for each in (scores[measure], theirs[best])]
        verdict = f"{ratio:.3f}" if ratio < 1 else f"**{ratio:.3f}, missed**"
        rows.append([name, f"{len(stream.rows):,}", f"`{measure}`", *losses, verdict, f"`{best}`"])
    header = ["Stream: label", "Rows", "Loss", "streamfit", "Vowpal Wabbit", "Ratio", "Its best setting"]
    ran = sum(bool(each[1]) for each in rows)
    return Result([table(header, rows)], f"Lower loss than the best of 12 Vowpal Wabbit settings on {wins} of {ran}")
