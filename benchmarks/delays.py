"""Three ways to deal with long delays, judged on the same events by the predictions that each made as they arrived."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import judged
from benchmarks.pages import Result, table
from benchmarks.streams import RETAIL
from streamfit.engine.honest_scores import HonestScores
from streamfit.join.columns import as_fields
from streamfit.join.lessons import Closed

DAY = 86_400
WAITING_OUT, UNCORRECTED, WAIT = "Waiting out the window", "Uncorrected", "`wait`"
MOST_MISCALIBRATION = 0.05


@dataclass(frozen=True)
class Delayed:
    """Two streams whose `time` is in seconds. The events have a column `row`, by which `truth` goes."""

    events: pd.DataFrame
    labels: pd.DataFrame
    key: list[str]
    features: dict[str, str]
    window: int
    wait: int
    chances: np.ndarray | None = None

    @property
    def truth(self) -> np.ndarray:
        labels = self.labels.assign(labelled=self.labels.time)
        joined = pd.merge_asof(self.events, labels, "time", by=self.key, direction="forward", tolerance=self.window)
        return joined.labelled.notna().to_numpy()


def retail() -> Delayed:
    """An invoice that starts with C cancels the customer's earlier purchases of that product."""
    rows = pd.read_csv(os.environ[RETAIL], dtype={"InvoiceNo": str}).dropna(subset=["CustomerID"])
    seconds = pd.to_datetime(rows.InvoiceDate).to_numpy("datetime64[s]").astype(int)
    rows = rows.assign(time=seconds, CustomerID=rows.CustomerID.astype(int)).sort_values("time", kind="stable")
    is_cancelled, key = rows.InvoiceNo.str.startswith("C"), ["CustomerID", "StockCode"]
    features = dict.fromkeys([*key, "Country"], "id") | {
        "Description": "text",
        "Quantity": "number",
        "UnitPrice": "number",
    }
    events = rows.loc[~is_cancelled, [*features, "time"]].reset_index(drop=True).rename_axis("row").reset_index()
    return Delayed(events, rows.loc[is_cancelled, [*key, "time"]], key, features, 30 * DAY, DAY)


def drifting(seed: int = 0, count: int = 900_000, days: int = 90, ads: int = 200) -> Delayed:
    """Each ad's log-odds wander by 0.15 a day, and its conversions take a time of its own: a day or so on average."""
    random = np.random.default_rng(seed)
    times = np.sort(random.integers(0, days * DAY, count))
    ad, site, price = random.integers(ads, size=count), random.integers(30, size=count), random.normal(size=count)
    pulls = np.zeros((days * 24, ads))
    pulls[0] = random.normal(0, 0.8, ads)
    for hour in range(1, len(pulls)):
        pulls[hour] = pulls[hour - 1] * 0.99927 + random.normal(0, 0.15 / 24**0.5, ads)
    chances = 1 / (1 + np.exp(2.3 - pulls[times // 3600, ad] - random.normal(0, 0.4, 30)[site] + 0.3 * price))
    delays = np.minimum(random.exponential(DAY * random.lognormal(0, 0.3, ads)[ad]), 7 * DAY).astype(int)
    events = pd.DataFrame(
        {"row": range(count), "ad": ad, "site": site, "price": price.round(3), "time": 1_700_000_000 + times}
    )
    labels = events[["row"]].assign(time=events.time + delays)[random.random(count) < chances].sort_values("time")
    return Delayed(events, labels, ["row"], {"ad": "id", "site": "id", "price": "number"}, 7 * DAY, DAY // 4, chances)


def predictions(
    spark: SparkSession, folder: Path, stream: Delayed, keys: dict[str, Any], **settings: Any
) -> pd.DataFrame:
    """Each model's, by row. They are taken as the windows close, since a job scores them by its own window."""
    found, add = [], HonestScores.add

    def noting(self: HonestScores, closed: Closed) -> None:
        names = [name for name in closed.rows.schema.names if name.startswith("prediction:")]
        columns = {name.split(":")[1].partition("@")[0]: closed.rows[name].flatten() for name in names}
        found.append(pd.DataFrame(columns, as_fields(closed.rows)["row"].to_numpy(False).astype(int)))
        add(self, closed)

    features = {"row": "ignore", "time": "ignore"} | stream.features
    settings = {"label": "y", "features": features, "metrics_port": 0, "drift_threshold": 1000} | settings
    labels = {"path": folder.with_name("labels"), "key": stream.key, "time": "time", "default": 0} | keys
    with (
        patch.object(HonestScores, "add", noting),
        streamfit.Trainer(spark, "streamfit.models:auto", checkpoint=folder, **settings) as trainer,
    ):
        trainer.attach(source={"path": folder.with_name("events")}, labels=labels, until_idle=True)
        trainer.await_termination()
    return pd.concat(found).dropna()


def write(stream: Delayed, folder: Path) -> None:
    for name, rows in (("events", stream.events), ("labels", stream.labels)):
        (folder / name).mkdir(parents=True)
        rows.to_csv(folder / name / "all.csv", index=False)


def compare(spark: SparkSession, folder: Path, title: str, stream: Delayed) -> str:
    write(stream, folder)
    ways = {
        WAITING_OUT: {"window": stream.window},
        UNCORRECTED: {"window": stream.wait},
        WAIT: {"window": stream.window, "wait": stream.wait},
    }
    found = {
        name: predictions(spark, folder / str(number), stream, keys).model
        for number, (name, keys) in enumerate(ways.items())
    }
    chances = pd.DataFrame(found).dropna()
    truth = stream.truth[chances.index]
    chances["Predicting the mean"] = truth.mean()
    if stream.chances is not None:
        chances["The true chances"] = stream.chances[chances.index]
    losses = -np.log(chances.where(np.broadcast_to(truth[:, None], chances.shape), 1 - chances).clip(1e-7)).mean()
    calibrations = chances.mean() / truth.mean()
    is_best = losses[WAIT] < min(losses[WAITING_OUT], losses[UNCORRECTED])
    off = judged(abs(calibrations[WAIT] - 1), MOST_MISCALIBRATION, at_most=True)
    aims = {WAIT: f"lowest of the three: {'met' if is_best else '**missed**'}; off by {off}"}
    lines = [[name, f"{losses[name]:.4f}", f"{calibrations[name]:.3f}", aims.get(name, "")] for name in chances]
    return table([f"{title}, {len(truth):,} events", "Log loss", "Calibration", "Aim"], lines)


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    real = (
        compare(spark, folder / "retail", "Online Retail", retail())
        if RETAIL in os.environ
        else f"Online Retail was not run: set `{RETAIL}`."
    )
    return Result([real, compare(spark, folder / "drifting", "Synthetic", drifting())])
