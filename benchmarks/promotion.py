"""What challengers make of a wrong learning rate, and how often one that is no better is promoted."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import SparkSession

import streamfit
from benchmarks.measuring import judged
from benchmarks.pages import Result, table
from benchmarks.streams import Stream, flights, liked
from streamfit.config.settings import PromotionSettings
from streamfit.engine.policies.comparison import Steps, has_won, observe
from streamfit.protocol.training import StepLoss

FILE_ROWS, BATCH_SIZE, WINDOW = 5120, 256, 50_000
WRONG_BY = 30
FACTORS = (1 / WRONG_BY, WRONG_BY**-0.5, WRONG_BY**0.5, WRONG_BY)
USUAL_RATE = 0.05
SEEDS, TRIALS = 15, 200


def written(stream: Stream, folder: Path) -> Path:
    folder.mkdir()
    for start in range(0, len(stream.rows), FILE_ROWS):
        stream.rows[start : start + FILE_ROWS].to_csv(folder / f"{start}.csv", index=False)
    return folder


def trained(spark: SparkSession, drops: Path, builder: str, **settings: Any) -> dict[str, Any]:
    checkpoint = drops.with_name(f"checkpoint {len(list(drops.parent.iterdir()))}")
    keys = {"label": "y", "checkpoint": checkpoint, "metrics_port": 0, "xla": False} | settings
    with streamfit.Trainer(spark, f"streamfit.models:{builder}", **keys) as trainer:
        trainer.attach(source={"path": drops, "order": "path", "max_files_per_batch": 1}, until_idle=True)
        trainer.await_termination()
        return trainer.status()


def at_rates(rate: float, factors: tuple[float, ...]) -> dict[str, Any]:
    challengers = {f"rate_{place}": {"options": {"learning_rate": rate * each}} for place, each in enumerate(factors)}
    return {"options": {"learning_rate": rate}, "challengers": challengers}


def rescues(spark: SparkSession, name: str, drops: Path, builder: str) -> list[list[str]]:
    """Challengers do not affect each other, so one job with no promotion gives every single setting's loss."""
    models = trained(spark, drops, builder, **at_rates(USUAL_RATE, FACTORS))["models"]
    losses = [each["recent_scores"]["loss"] if each["role"] != "retired" else np.inf for each in models.values()]
    best, rate = min(zip(losses, [USUAL_RATE * each for each in (1, *FACTORS)], strict=True))
    rows = []
    for start in (rate / WRONG_BY, rate * WRONG_BY):
        status = trained(spark, drops, builder, promotion_automatic=True, **at_rates(start, FACTORS))
        alone, loss = status["models"]["model"]["recent_scores"]["loss"], status["recent_scores"]["loss"]
        promotions = sum(each["kind"] == "promotion" for each in status["changes"])
        figures = [f"{rate:.2g}", f"{start:.2g}", f"{alone / best:.3f}", str(promotions), f"{loss / best:.3f}"]
        rows.append([f"{name}, `{builder}`", *figures, judged(loss / best, 1.02, at_most=True)])
    return rows


def step_losses(stream: Stream, seed: int) -> list[StepLoss]:
    from streamfit import models
    from tests.learning.local import LocalJob

    records = stream.rows.astype(object).where(stream.rows.notna(), None).to_dict("records")
    job = LocalJob(models.dcn, records[:FILE_ROWS], label="y", batch_size=BATCH_SIZE, seed=seed)
    return job.train(records).step_losses


def is_ever_promoted(champion: list[StepLoss], challenger: list[StepLoss]) -> bool:
    """The rule is asked after every step."""
    settings, compared = PromotionSettings(), None
    for steps in zip(champion[:-1], challenger[:-1], strict=True):
        sides = (Steps([each], BATCH_SIZE) for each in steps)
        compared = observe(compared, *sides, BATCH_SIZE, WINDOW, 1 - settings.confidence)
        if has_won(compared, settings.margin):
            return True
    return False


def false_promotions(name: str, stream: Stream) -> list[str]:
    runs = [step_losses(stream, seed) for seed in range(SEEDS)]
    count = sum(is_ever_promoted(*pair) for pair in itertools.islice(itertools.permutations(runs, 2), TRIALS))
    return [f"{name}, `dcn`", f"{count} of {TRIALS}", judged(count, TRIALS // 20, at_most=True)]


def run(spark: SparkSession, folder: Path, rounds: int) -> Result:
    streams = {"Flights": flights(), "MovieLens": liked()}
    drops = {name: written(stream, folder / name) for name, stream in streams.items()}
    cases = (("Flights", "linear"), ("Flights", "auto"), ("MovieLens", "dcn"))
    rows = [row for name, builder in cases for row in rescues(spark, name, drops[name], builder)]
    header = ["Recent loss over the best single rate's", "Best rate", "First rate", "Left alone", "Promotions"]
    return Result(
        [
            table([*header, "With challengers", "Aim"], rows),
            table(
                ["Equal models with other seeds", "Promoted", "Aim"],
                itertools.starmap(false_promotions, streams.items()),
            ),
        ]
    )
