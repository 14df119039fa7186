"""Writes that the kernel really refuses, through a limit on the size of files."""

import resource
import tempfile
from contextlib import contextmanager

import pyarrow as pa
import pytest

from streamfit.protocol import disks
from streamfit.protocol.errors import StorageError, transient_domain
from streamfit.protocol.training import PutRows
from streamfit.serving.export import exported
from streamfit.serving.versions import Versions
from streamfit.store.manifest import ModelRecord
from streamfit.worker.row_buffer import RowBuffer
from streamfit_connectors.filesystems.local import LocalFolder
from tests.learning.harness import code, settings
from tests.unit.store.support import assert_tidy, model_at, train, writer_of

LARGE = bytes(200_000)


@contextmanager
def refused(directory, setting):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) // 2, before[1]))
    try:
        with pytest.raises(StorageError) as raised:
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (line,) = str(raised.value).splitlines()
    assert [part for part in (str(directory), setting, "File too large") if part not in line] == []
    assert transient_domain(raised.value) == "storage"


def test_a_commit_names_the_checkpoint_and_goes_through_once_there_is_room(tmp_path):
    writer = writer_of(root := LocalFolder(tmp_path))

    with refused(tmp_path, "[checkpoint] path"):
        writer.require_room()
    assert root.names("staged") == []
    with refused(tmp_path, "[checkpoint] path"):
        train(writer, LARGE)

    writer.reload()
    train(writer, LARGE)
    assert model_at(root) == LARGE
    assert_tidy(root)


def test_a_version_names_the_publish_path_and_leaves_nothing_behind(tmp_path):
    LocalFolder(tmp_path / "model").create("weights", LARGE)
    versions = Versions(LocalFolder(tmp_path / "served"))

    with refused(tmp_path / "served", "[publish] path"):
        versions.add(tmp_path / "model", 1)

    assert versions.folder.names() == []


def test_rows_that_could_not_be_spilled_fail_the_batch_and_not_the_next(tmp_path):
    rows = pa.record_batch({"bytes": [LARGE]})
    (tmp_path / "node").mkdir()
    buffer = RowBuffer(tmp_path / "node")
    buffer.open("first", 0)

    with refused(tmp_path, "spark.local.dir"):
        buffer.put_rows(PutRows("first", [(0,)], 0), [rows])
        next(buffer.rows((0,), 0))

    buffer.open("second", 0)
    buffer.put_rows(PutRows("second", [(0,)], 0), [rows])
    assert list(buffer.rows((0,), 0)) == [rows]


def test_a_probe_finds_a_scratch_folder_that_has_no_room(tmp_path):
    disks.DRIVER_SCRATCH.require_room(tmp_path, 1)

    with refused(tmp_path, "TMPDIR"):
        disks.DRIVER_SCRATCH.require_room(tmp_path, 1)


def test_the_local_copy_on_its_way_to_hadoop_is_not_blamed_on_the_checkpoint():
    with (
        refused(tempfile.gettempdir(), "TMPDIR"),
        disks.CHECKPOINT.writing("hdfs://cluster/checkpoint"),
        tempfile.TemporaryFile() as copy,
    ):
        copy.write(LARGE)


def test_an_export_names_the_temporary_directory():
    model = ModelRecord(fields={}, fingerprint={})

    with refused(tempfile.gettempdir(), "TMPDIR"), exported(model, {"model": [LARGE]}, code(dict), settings(), {}):
        pass
