"""Partition columns, in folders that real Spark has written."""

import datetime as dt
import math
from collections import Counter

from streamfit.protocol.ranges import Position
from streamfit.sources.decoding import Decoding
from streamfit.sources.files.batch import FileBatch
from streamfit.sources.files.directory import files_at
from streamfit.sources.transforms.transform import Output
from streamfit.store.manifest import NOTHING
from streamfit_connectors.records.contract import Column
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests.integration.harness import tallies

KEYS = ["region", "Unit Price", "n", "day", "at", "flag"]
SCHEMA = "id long, region string, `Unit Price` double, n int, day date, at timestamp, flag boolean"
ROWS = [
    (0, "a/b=c: 100% +é?", 1.5, -1, dt.date(2026, 1, 2), dt.datetime(2026, 1, 2, 3, 4, 5), True),
    (1, None, 2.0, 7, None, dt.datetime(1969, 12, 31), False),
    (2, "007", None, None, dt.date(9999, 12, 31), None, None),
]


def test_partition_values_are_the_columns_that_spark_reads_back(spark, tmp_path):
    for form in ("parquet", "json", "csv"):
        path, options = str(tmp_path / form), {"header": True} if form == "csv" else {}
        spark.createDataFrame(ROWS, SCHEMA).coalesce(1).write.partitionBy(*KEYS).options(**options).format(form).save(
            path
        )
        decoding = Decoding(make_format(FormatOptions(format=form)))
        batch = FileBatch(Position(), decoding, NOTHING, spark, *files_at(spark, path, "It"), math.inf)
        ours = []

        def collect(frames, ours=ours):
            ours[:] = frames[0].orderBy("id").select(KEYS).collect()

        assert batch.transform_run().attempt(
            Output(tuple(Column(name, "string") for name in ["id", *KEYS])), None, collect
        )

        assert ours == spark.read.options(**options).format(form).load(path).orderBy("id").select(KEYS).collect()


def test_a_model_is_fed_a_partition_column_and_a_label_from_folders(spark, train_backlog, drops, checkpoint):
    rows = [(each % 4, each % 2, float(each)) for each in range(8)]
    frame = spark.createDataFrame(rows, "id int, y int, x double").coalesce(1)
    frame.write.mode("append").partitionBy("y", "id").parquet(str(drops))

    status = train_backlog(source={"format": "parquet"})

    assert status["rows"] == {"read": 8, "trained": 8, "rejected": 0, "skipped": 0, "waiting": 0}
    assert tallies(checkpoint) == Counter(dict.fromkeys(range(4), 2))
