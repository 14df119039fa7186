"""A transform that works row by row keeps columns out of the JVM, and its splits are trained as they come."""

import json
import logging
from collections import Counter
from contextlib import closing
from functools import partial

import pandas as pd
import pytest
from pyspark.sql import functions as F

from streamfit.protocol.ranges import Position
from streamfit.sources import decoding
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.transforms.by_row import find_bypass
from streamfit.store.manifest import NOTHING
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests import tally
from tests.integration.harness import await_rows, drop, tallies
from tests.integration.sources.consumer import Reader
from tests.support import wait_until

WANTED = (Column("x", "float32"), Column("word", "string"), Column("list", "int32", (2,)))


def doubled(values: pd.Series) -> pd.Series:
    return 2 * values


def by_udf(frame):
    return frame.withColumn("x", F.pandas_udf(doubled, "long")("n"))


def less_the_mean(frame):
    return frame.withColumn("x", F.lit(frame.agg(F.mean("n")).first()[0]))


TRANSFORMS = {
    "renames": (lambda frame: frame.withColumnRenamed("n", "x"), {"x", "word", "list"}),
    "filters": (lambda frame: frame.where("n % 7 > 2 and n < 500").withColumn("x", frame.n / 2), {"word", "list"}),
    "explodes": (lambda frame: frame.withColumn("x", F.explode("list")), {"word"}),
    "udf": (by_udf, {"word", "list"}),
    "own-job": (less_the_mean, {"word", "list"}),
    "sorts": (lambda frame: frame.withColumn("x", frame.n).orderBy(F.desc("n")), None),
    "new-origin": (
        lambda frame: frame.withColumns({"x": frame.n, "_origin": frame._origin.withField("a", F.lit(1))}),
        None,
    ),
}


@pytest.mark.parametrize(("transform", "passed"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_nodes_get_the_same_rows_as_through_the_jvm(spark, drops, tmp_path, monkeypatch, transform, passed):
    records = [{"n": n, "word": f"é{n}", "list": [n, -n], "unread": n} for n in range(600)]
    records[5]["word"] = None
    drop(drops, "a.json", "".join(json.dumps(each) + "\n" for each in records))
    found = []

    def rows(find):
        monkeypatch.setattr(decoding, "find_bypass", find)
        decoder = Decoding(make_format(FormatOptions(format="json")), transform)
        batch = FileBatch(Position(), decoder, NOTHING, spark, LocalFolder(drops), ["a.json"], 4000)
        with closing(Reader(tmp_path)) as reader:
            read = reader.read(batch, WANTED)
        return read.rows, [each for report in read.reports.values() for each in report.sample]

    bypassed = rows(lambda frame: found.append(find_bypass(frame)) or found[-1])

    assert (found[-1] and set(found[-1].passed)) == passed
    assert len(bypassed[0]) > 200
    assert bypassed == rows(lambda _: None)


@pytest.mark.long
def test_training_begins_while_spark_reads_and_is_undone_if_a_later_record_raises(
    make_trainer, drops, checkpoint, tmp_path, caplog
):
    stepped = tmp_path / "stepped"

    def checked(ids: pd.Series) -> pd.Series:
        if (ids < 0).any():
            wait_until(stepped.exists, 60)
            raise ValueError("no such id")
        return ids

    def prepare(frame):
        return frame.withColumn("id", F.pandas_udf(checked, "long")("id"))

    def drop_batch(name, *files):
        """Each file is large enough for a task of its own."""
        (folder := tmp_path / name).mkdir()
        for number, ids in enumerate(files):
            drop(folder, f"{number}.csv", "id,y,note\n" + "".join(f"{id_},0,{'x' * 60_000}\n" for id_ in ids), number)
        folder.rename(drops / name)

    caplog.set_level(logging.INFO, "streamfit")
    trainer = make_trainer(partial(tally.build, on_step=lambda _: stepped.touch()), batch_size=4)
    trainer.attach(source={"path": drops, "transform": prepare}, trigger="100ms")
    drop_batch("a", range(3))
    await_rows(trainer, 3)
    stepped.unlink()
    drop_batch("b", range(3, 23), [*range(23, 42), -1])
    status = await_rows(trainer, 43)

    assert caplog.text.count("starts again from the last commit") == 1
    assert tallies(checkpoint) == Counter(range(42))
    assert status["reject_causes"] == {"transform_error": 1}
    assert not sum(trainer._state.retries.values())
