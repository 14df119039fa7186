"""Runs the page "Changing a running job"."""

import json
import re
import shlex
import sys
from importlib.resources import files

import pandas as pd
import pytest

from tests.integration.harness import REPOSITORY, Run, drop, store_at

ROWS = 2000


@pytest.mark.long
@pytest.mark.timeout(900)
def test_every_command_of_the_page_does_what_it_says(tmp_path, drops, checkpoint):
    flights = pd.read_csv(str(files("streamfit.cli.demo") / "flights2013.csv.gz"), nrows=10 * ROWS)
    flights = flights.assign(late=flights.pop("arr_delay") >= 15)
    chunks = (flights[start : start + ROWS] for start in range(0, len(flights), ROWS))
    (tmp_path / "history").mkdir()
    for month in (1, 2, 10):
        drop(tmp_path / "history", f"month={month}/part.parquet", next(chunks).to_parquet(index=False))
    arrivals = iter([["1.csv"], ["2.csv", "broken-1.csv"], ["3.csv"], ["4.csv"]])
    output, shown = "", []

    for kind, block in re.findall(r"```(\w*)\n(.*?)```", (REPOSITORY / "docs" / "changing.md").read_text(), re.DOTALL):
        if kind == "toml":
            with (tmp_path / "job.toml").open("a") as job:
                job.write(f"\n{block}")
        shown += block.splitlines() if not kind else []
        for command in map(shlex.split, block.splitlines() if kind == "sh" else ()):
            for name in next(arrivals) if command[1] == "train" else ():
                drop(drops, name, next(chunks).to_csv(index=False))
            output += Run([sys.executable, "-m", *command], tmp_path).finish()

    status = store_at(checkpoint).head().status()
    assert status["rows"] == {"read": 8 * ROWS, "trained": 7 * ROWS, "rejected": 0, "skipped": ROWS, "waiting": 0}, (
        json.dumps(status)
    )
    assert [each["kind"] for each in status["changes"]] == ["migration", "replay", "promotion"]
    assert {name: each["role"] for name, each in status["models"].items()} == {
        "faster": "champion",
        "model": "challenger",
        "deep": "challenger",
    }
    assert (tmp_path / "deep.keras").exists()
    assert "backfill 66%, 1 file left, about" in output
    assert [line for line in shown if " ".join(line.split()) not in " ".join(output.split())] == []
    print(output)
