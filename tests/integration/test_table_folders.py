"""Directories that other programs write: tables, Spark's file sink, and Parquet's summary files."""

import json
import shutil
import uuid
from collections import Counter
from pathlib import Path

import pytest

import streamfit
from streamfit.config.sources import parse_source
from streamfit.sources.choice import Attachment, choose_source
from streamfit.sources.files.directory import files_at
from streamfit.store.manifest import NOTHING
from streamfit_connectors.filesystems.local import LocalFolder
from streamfit_connectors.filesystems.locations import open_folder
from tests.integration.harness import await_rows, drop, id_csv, scrape, store_at, tallies
from tests.support import wait_until
from tests.table_logs import Delta

pytestmark = pytest.mark.filterwarnings("ignore:DStream is deprecated")


def source_at(spark, root, stream=None, **keys):
    return choose_source(spark, Attachment(stream, parse_source(keys), False, False), store_at(root), NOTHING)


def first_batch(spark, path, root):
    """The names in the batch that a new job would begin with."""
    return [file.name for file in source_at(spark, root, path=str(path)).sample(NOTHING).position.files]


def waiting_files(spark, root, stream=None, **keys):
    return source_at(spark, root, stream, **keys).lag_probe.measure(NOTHING.position).files


@pytest.mark.parametrize("kind", ["files", "dstream"])
def test_a_delta_table_trains_its_appends_and_stops_at_a_compaction(make_trainer, drops, checkpoint, caplog, kind):
    table = Delta(drops)
    trainer = make_trainer()
    trainer.attach(source={"kind": kind, "path": drops, "format": "parquet"}, trigger="200ms")
    for name in ("_metadata", "_common_metadata", "_SUCCESS"):
        drop(drops, name, b"PAR1")
    first, slow = table.append(range(10)), table.write(range(10, 20))
    await_rows(trainer, 10)
    wait_until(lambda: store_at(checkpoint).head().position.deferred == (slow,))
    wait_until(lambda: scrape(trainer.metrics_url).get("streamfit_feed_lag_files") == 0)
    table.commit(added=[slow])
    await_rows(trainer, 20)

    compacted = table.write(range(20))
    wait_until(lambda: store_at(checkpoint).head().position.deferred == (compacted,))
    table.commit(added=[compacted], removed=[first, slow])

    with pytest.raises(streamfit.InputError, match=r"Delta table .* has rewritten"):
        trainer.await_termination(timeout=120)
    assert tallies(checkpoint) == Counter(range(20))
    assert trainer.status()["rows"]["rejected"] == 0
    assert "is a table in Delta format" in caplog.text


def test_summary_files_are_no_input_on_hadoop(spark, hdfs, tmp_path):
    folder = open_folder(f"{hdfs.uri}/{uuid.uuid4().hex}", spark.sparkContext)
    data = ["_a=1.csv", "_a=p", "a", "a_metadata", "mp"]
    for name in ("_metadata", "_common_metadata", "_metadata.d/a.csv", "_a=1.tmp", "b._COPYING_", *data):
        folder.create(name, id_csv([1]).encode())

    assert first_batch(spark, folder.uri, tmp_path) == data


def test_a_summary_file_that_spark_has_already_logged_is_passed_over(spark, drops, checkpoint):
    drop(drops, "a.csv", id_csv([1]))
    drop(drops, "_metadata", b"PAR1")
    entries = [{"path": file.as_uri(), "timestamp": 1, "batchId": 0} for file in sorted(drops.iterdir())]
    root = LocalFolder(checkpoint)
    root.create("spark/0/sources/0/0", "\n".join(["v1", *map(json.dumps, entries)]).encode())
    root.create("spark/0/offsets/0", b'v1\n{}\n{"logOffset":0}')
    source, submitted = source_at(spark, checkpoint, path=str(drops)), []

    source._submit = submitted.append
    source._discover(source._log, 0, None)

    assert [[file.name for file in batch.range.files] for batch in submitted] == [["a.csv"]]


def test_only_what_another_stream_has_committed_is_lag_or_input(spark, drops, tmp_path):
    drop(drops, "a.csv", id_csv(range(3)))
    sink = tmp_path / "out" / "sink"
    writer = spark.readStream.text(str(drops)).writeStream.option("checkpointLocation", str(tmp_path / "theirs"))
    assert writer.trigger(availableNow=True).format("text").start(str(sink)).awaitTermination(120)
    (committed,) = (file.name for file in sink.glob("part-*"))
    shutil.copy(sink / committed, sink / f"part-00000-{uuid.uuid4()}-c000.txt")
    root = tmp_path / "root"

    for path in (sink, sink.parent):
        name = str(Path(sink, committed).relative_to(path))
        assert waiting_files(spark, root, path=str(path)) == 1
        assert files_at(spark, str(path), "`holdout`")[1] == [name]
        assert first_batch(spark, path, root) == [name]
    assert waiting_files(spark, root, spark.readStream.text(str(sink)), path=str(sink)) == 1


def test_the_lag_of_a_users_dataframe_counts_only_the_files_that_it_reads(spark, drops, checkpoint):
    for name in ("a.csv", "_metadata", "old/b.csv"):
        drop(drops, name, id_csv([1]))

    for recursive, files in ((False, 1), (True, 2)):
        stream = spark.readStream.option("recursiveFileLookup", recursive).text(str(drops))
        assert waiting_files(spark, checkpoint, stream, path=str(drops)) == files
