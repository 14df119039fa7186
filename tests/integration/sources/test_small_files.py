"""Small files take shorter ways than large ones, to the same result."""

import gzip
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from streamfit.protocol.ranges import Position
from streamfit.sources.decoding import Decoding
from streamfit.sources.files import batch as files
from streamfit.sources.files import selection
from streamfit.sources.query import query_log
from streamfit.store.manifest import NOTHING
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.filesystems.locations import open_folder
from streamfit_connectors.records.formats import FormatOptions, make_format
from tests.integration.harness import id_csv
from tests.integration.sources.consumer import Consumer
from tests.integration.sources.inputs import Files

CSV = Decoding(make_format(FormatOptions(format="csv")))
CONTENTS = {
    "plain [1] 100%.csv": id_csv(range(500)).encode(),
    "day=1/bad.csv": b"id,y\n500,0\nx,0\n501\n502,0",
    "packed.csv.gz": gzip.compress(id_csv(range(503, 600)).encode()),
    "picture.csv": b"\x89PNG\r\n\x1a\n",
    "wide.csv": id_csv([600]).encode("utf-16"),
}


def jobs_run(spark):
    return spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs()


@pytest.mark.parametrize("place", ["local", "hdfs"])
def test_the_driver_reads_a_small_batch_as_sparks_tasks_do(spark, reader, request, drops, monkeypatch, place):
    uri = f"{request.getfixturevalue('hdfs').uri}/{uuid.uuid4().hex}" if place == "hdfs" else f"file:{drops}"
    folder = open_folder(uri, spark.sparkContext)
    for name, content in CONTENTS.items():
        folder.create(name, content)

    def read():
        before = jobs_run(spark)
        got = reader.read(files.FileBatch(Position(), CSV, NOTHING, spark, folder, list(CONTENTS), split_bytes=1000))
        return jobs_run(spark) > before, got.ids, {key: replace(each, attempt=0) for key, each in got.reports.items()}

    used_spark, ids, reports = read()
    monkeypatch.setattr(files, "DRIVER_BYTES", 0)

    assert (used_spark, ids) == (False, [each for each in range(601) if each != 501])
    assert read() == (True, ids, reports)


def test_a_file_that_only_executors_may_read_is_left_to_them(spark, reader, drops):
    class DeniedToTheDriver(LocalFolder):
        def open(self, name):
            raise PermissionError(13, "Permission denied")

    (drops / "a.csv").write_text(id_csv([1, 2]))

    batch = files.FileBatch(Position(), CSV, NOTHING, spark, DeniedToTheDriver(drops), ["a.csv"])

    assert reader.read(batch).ids == [1, 2]


@pytest.mark.parametrize(("limit", "lengths"), [(None, [30, 10, 10, 5]), (10, [10, 10, 10, 10, 10, 5])])
def test_one_trigger_gives_many_batches_which_grow_in_a_backlog_unless_they_are_limited(
    spark, drops, checkpoint, monkeypatch, limit, lengths
):
    with closing(Files(drops)) as input_:
        input_.keys.pop("max_files_per_batch")
        input_.keys |= {"max_files_per_batch": limit} if limit else {}
        input_.add(55)
        monkeypatch.setattr(selection, "_BACKLOG_FILES", 25)
        monkeypatch.setattr(
            selection, "_BACKLOG_BYTES", sum((drops / name).stat().st_size for name in [*input_.contents][:30])
        )
        consumer = Consumer(spark, input_, checkpoint)
        consumer.run_until_idle()

    assert consumer.ids == input_.ids
    assert [len(read.batch.position.files) for read in consumer.reads] == lengths
    assert query_log(consumer.store.root, 0).last_planned() == 0
