"""Our training loop alone, from memory: the dense network beside the limit, and the click models."""

from contextlib import closing
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks import clicks, vowpal_wabbit
from benchmarks.csv_drops import MICRO_BATCH, MINIBATCH, images
from benchmarks.in_memory import Loop, limit, our_loop
from benchmarks.measuring import CORES, compare, spread, time_in_turn
from benchmarks.pages import Result, table
from tests import models

CLICK_MODELS = {
    "Logistic regression on 2^22 weights": vowpal_wabbit.build,
    "A network with one table of 2^20 x 16": clicks.build,
    "A network with 26 tables of 2^16 x 16": clicks.with_table_per_field,
}


def dense(rounds: int) -> str:
    columns = dict(zip(("pixels", "label"), images(), strict=True))
    name, bare = limit(models.fashion, images, MINIBATCH)
    arguments = (our_loop, models.fashion, columns, "label", MINIBATCH)
    with closing(Loop(CORES, *arguments)) as ours, closing(Loop(1, *arguments)) as alone:
        seconds = time_in_turn(
            {"Our loop, with the default threads": ours, name: bare, "Ours, 1 thread": alone}, rounds
        )
    return compare("The dense network from memory", MICRO_BATCH, seconds, {name: 0.85})


def click_models(rounds: int) -> str:
    events, rows = vowpal_wabbit.events(MICRO_BATCH, seed=0), []
    columns = {name: events[name].to_numpy() for name in events.column_names}
    for name, build in CLICK_MODELS.items():
        with closing(Loop(1, our_loop, build, columns, "clicked", 256)) as ours:
            timings = time_in_turn({name: ours}, rounds)[name], ours.cpu_seconds[1:]
        rows.append([name, *(spread([MICRO_BATCH / each for each in seconds]) for seconds in timings)])
    return table(["Clicks from memory, 1 thread", "Rows/s", "Rows per CPU second"], rows)


def run(_: SparkSession, __: Path, rounds: int) -> Result:
    return Result([dense(rounds), click_models(rounds)])
