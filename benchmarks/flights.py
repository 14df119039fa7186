"""How well the demo's model learns the flights, beside Vowpal Wabbit. Both choose their settings on January alone.

Each 256 rows are scored before they are learned. In real life a flight's label would come hours after its row.
"""

import itertools
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

from benchmarks.measuring import IMAGES
from benchmarks.pages import Result, table
from streamfit.cli.demo.template import model as demo

BLOCK = 256
FEATURES = (*demo.WORDS, *demo.HOURS)
OURS = [
    {"rate": rate, "fast_rate": fast_rate, "fading": fading}
    for rate, fast_rate, fading in itertools.product((0.5, 1.0, 2.0), (2, 4, 8, 16), (0.1, 0.25))
]
THEIRS = [
    f"{updates} -l {rate * scale:g} {extra}".strip()
    for (updates, scale), rate, extra in itertools.product(
        (("--sgd --power_t 0", 1), ("--adaptive", 25)), (0.005, 0.01, 0.02, 0.04), ("", "-q ff", "--l2 0.001")
    )
]
PLOT = IMAGES / "flights.png"


def load() -> pd.DataFrame:
    flights = pd.read_csv(str(files("streamfit.cli.demo") / "flights2013.csv.gz")).dropna(subset=["arr_delay"])
    hours = {"departure_hour": flights.sched_dep_time // 100, "arrival_hour": flights.sched_arr_time // 100}
    return flights.assign(late=flights.arr_delay >= 15, **hours).reset_index(drop=True)


def auc(late: Any, scores: Any) -> float:
    late = np.asarray(late)
    positives = late.sum()
    return (pd.Series(scores).rank()[late].sum() - positives * (positives + 1) / 2) / (positives * (~late).sum())


def with_keras(flights: pd.DataFrame, settings: dict[str, float], learns_until: int | None = None) -> np.ndarray:
    """Plain Keras, whose update the service is tested to match. The service does not report single scores."""
    import tensorflow as tf

    model = demo.build(**settings)
    columns = {name: flights[name].to_numpy(object if name in demo.WORDS else "int32") for name in FEATURES}
    labels = flights.late.to_numpy("float32")[:, None]
    specs = {name: tf.TensorSpec([None], "string" if name in demo.WORDS else "int32") for name in FEATURES}
    predict = tf.function(model, input_signature=[specs])
    learn = tf.function(lambda x, y: model.train_step((x, y)), input_signature=[specs, tf.TensorSpec([None, 1])])
    scores = []
    for start in range(0, len(flights), BLOCK):
        block = {name: values[start : start + BLOCK] for name, values in columns.items()}
        scores.append(predict(block).numpy().ravel())
        if learns_until is None or start + BLOCK <= learns_until:
            learn(block, labels[start : start + BLOCK])
    return np.concatenate(scores)


def with_vowpal_wabbit(flights: pd.DataFrame, settings: str) -> np.ndarray:
    from vowpalwabbit import Workspace

    workspace = Workspace(f"--loss_function logistic --quiet -b 20 {settings}")
    rows = flights[list(FEATURES)].itertuples(index=False)
    lines = ["|f " + " ".join(f"{name}={value}" for name, value in zip(FEATURES, row, strict=True)) for row in rows]
    labels, scores = np.where(flights.late, 1, -1), []
    for start in range(0, len(lines), BLOCK):
        block = lines[start : start + BLOCK]
        scores += map(workspace.predict, block)
        for label, line in zip(labels[start:], block, strict=False):
            workspace.learn(f"{label} {line}")
    workspace.finish()
    return np.array(scores)


def best_on(january: pd.DataFrame, side: Callable[[pd.DataFrame, Any], np.ndarray], candidates: list[Any]) -> Any:
    """The first week is left out of the score, as every setting starts from nothing."""
    later = (january.day > 7).to_numpy()
    return max(candidates, key=lambda each: auc(january.late[later], side(january, each)[later]))


def plot(flights: pd.DataFrame, sides: dict[str, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    months = [(flights.month == month).to_numpy() for month in range(2, 13)]
    for name, scores in sides.items():
        values = [auc(flights.late[rows], scores[rows]) for rows in months]
        axes.plot("Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), values, marker="o", label=name)  # noqa: SIM905
    axes.set(ylabel="AUC within the month", title="Late arrivals from New York, 2013")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=110, metadata={"Software": None})


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    flights = load()
    january, rest = flights[flights.month == 1], (flights.month > 1).to_numpy()
    ours, theirs = best_on(january, with_keras, OURS), best_on(january, with_vowpal_wabbit, THEIRS)
    sides = {
        "The demo's model": with_keras(flights, {}),
        "The same, frozen after January": with_keras(flights, {}, learns_until=len(january)),
        "Vowpal Wabbit": with_vowpal_wabbit(flights, theirs),
    }
    plot(flights, sides)
    sides[f"Vowpal Wabbit with the best of its {len(THEIRS)}: `{theirs}`"] = sides.pop("Vowpal Wabbit")
    sides["Vowpal Wabbit, `--sgd --power_t 0 -l 0.01`"] = with_vowpal_wabbit(flights, "--sgd --power_t 0 -l 0.01")
    sides[f"The demo's model with the best of its {len(OURS)} settings"] = with_keras(flights, ours)
    sides["The demo's model without its fast weights"] = with_keras(flights, {"rate": 2.0, "fast_rate": 0})
    rows = [[name, f"{auc(flights.late[rest], scores[rest]):.4f}"] for name, scores in sides.items()]
    return Result([table(["Side", "AUC from February on"], rows)])
