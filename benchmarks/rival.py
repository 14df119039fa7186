"""Vowpal Wabbit's progressive loss on a stream, when each 256 rows are scored before they are learned."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.streams import PACKAGES, Stream

BLOCK = 256
UPDATES = ("-l 0.05", "-l 0.5", "-l 2", *(f"--sgd --power_t 0 -l {rate}" for rate in (0.002, 0.01, 0.05)))
SETTINGS = [f"{update} {pairs}".strip() for update, pairs in itertools.product(UPDATES, ("", "-q ii -q in -q nn"))]
"""Its default update at three rates, and a constant rate, which follows drift; each with and without pairs."""


def _features(stream: Stream) -> pd.Series:
    rows = stream.rows
    ids = {name: rows[name] for name in stream.ids}
    for name in stream.times:
        times = pd.to_datetime(rows[name]).dt
        ids |= {f"{name}.hour": times.hour, f"{name}.weekday": times.weekday, f"{name}.month": times.month}
    lines = pd.Series("|i", rows.index)
    for number, values in enumerate(ids.values()):
        lines += f" {number}=" + values.astype(str).str.replace(r"[\s:|]", "_", regex=True)
    lines += " |n"
    spoken_for = ["y", *stream.ids, *stream.texts, *stream.times, *stream.unused]
    for number, (_, values) in enumerate(rows.drop(columns=spoken_for).items()):
        lines += f" n{number}:" + ((values - values.mean()) / values.std()).fillna(0).round(4).astype(str)
    for name in stream.texts:
        lines += " |t " + rows[name].fillna("").str.lower().str.replace(r"\W+", " ", regex=True)
    return lines


def _turns(stream: Stream) -> Iterator[tuple[range, range]]:
    """The rows to score, and then the block to learn. With late labels, a block is learned when its last row is due."""
    count, done = len(stream.rows), 0
    for start in range(0, count, BLOCK):
        block = range(start, min(start + BLOCK, count))
        come = block.stop
        if late := stream.late:
            come = int(late.times.searchsorted(late.times[block[-1]] + late.window, "right"))
        yield range(done, come), block
        done = come


def counted_rows(stream: Stream) -> slice:
    """With late labels, streamfit scores no row before its first step, nor one whose window is still open."""
    if not (late := stream.late):
        return slice(None)
    return slice(next(_turns(stream))[0].stop, int(late.times.searchsorted(late.times.max() - late.window)))


def losses(stream: Stream, folder: Path) -> dict[str, float]:
    """For each setting, the log loss, or the mean squared error of a number. It learns the number standardised."""
    from vowpalwabbit import Workspace

    label = stream.rows.y
    classes, names = pd.factorize(label, sort=True)
    if label.dtype == float:
        targets, task = ((label - label.mean()) / label.std()).round(5), ""
    elif len(names) == 2:
        targets, task = 2 * label - 1, "--loss_function logistic --link logistic"
    else:
        targets, task = classes + 1, f"--loss_function logistic --oaa {len(names)} --probabilities"
    lines, targets, is_scored = _features(stream).tolist(), list(targets), []
    with (data := folder / "rows.vw").open("w") as file:
        for scored, learned in _turns(stream):  # a line with no label is only scored
            file.writelines(f"{lines[row]}\n" for row in scored)
            file.writelines(f"{targets[row]} {lines[row]}\n" for row in learned)
            is_scored += [True] * len(scored) + [False] * len(learned)
    # Its runs take longer than ours, and repeat exactly.
    key = hashlib.sha256(data.read_bytes() + repr((task, SETTINGS, version("vowpalwabbit"))).encode()).hexdigest()
    if (kept := PACKAGES / f"{key}.json").exists():
        return json.loads(kept.read_text())
    found = {}
    for setting in SETTINGS:
        options = [str(data), "-p", str(folder / "scores"), *f"--quiet -b 24 {task} {setting}".split()]
        with Workspace(arg_list=options) as workspace:
            workspace.run_parser()
        scores = pd.read_csv(folder / "scores", sep=" ", header=None)[is_scored]
        if label.dtype == float:
            found[setting] = float(np.mean((scores[0].to_numpy() - targets) ** 2) * label.var())
            continue
        if len(names) == 2:
            chances = np.stack([1 - scores[0], scores[0]], axis=1)
        else:
            chances = scores.map(lambda text: float(text.partition(":")[2])).to_numpy()
        found[setting] = float(-np.log(chances[np.arange(len(label)), classes].clip(1e-7))[counted_rows(stream)].mean())
    kept.write_text(json.dumps(found))
    return found
