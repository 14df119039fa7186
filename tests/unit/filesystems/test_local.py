import errno
import os
from pathlib import Path

import pytest

from streamfit_connectors.filesystems.locations import local_path, open_folder, split_location, without_globs


@pytest.mark.parametrize("prefix", ["file:", "file://", "file://localhost"])
def test_a_file_location_is_opened_without_spark_and_has_no_escapes(prefix, tmp_path):
    folder = open_folder(f"{prefix}{tmp_path}/a%20b 12:30 [é]*", context=None)
    folder.create("c:d", b"data")
    assert (tmp_path / "a%20b 12:30 [é]*" / "c:d").read_bytes() == b"data"
    assert folder.uri == f"file:{tmp_path}/a%20b 12:30 [é]*"


@pytest.mark.parametrize("location", ["/models", "models", "hdfs:///models", "file://elsewhere/models"])
def test_other_locations_are_left_to_hadoop(location):
    assert local_path(location) is None


def test_a_place_to_write_is_local_unless_it_has_a_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert split_location("out/12:30.keras") == (f"file:{Path.cwd()}/out/", "12:30.keras")
    assert split_location("hdfs:///models/late/") == ("hdfs:///models/", "late")


def test_glob_characters_are_escaped_for_spark():
    assert without_globs("/a[1]{b}*?\\") == r"/a\[1\]\{b\}\*\?\\"


def test_deleting_a_link_keeps_the_folder_that_it_points_to(root):
    root.create("kept/a", b"")
    root.local_path("link").symlink_to("kept")
    root.delete("link")
    assert list(root.walk()) == ["kept/a"]


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP])
def test_a_disk_without_hard_links_still_publishes_without_overwriting(root, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", refuse)
    for name in "ab":
        root.create(name, name.encode())
    root.publish("a", "target")
    with pytest.raises(FileExistsError):
        root.publish("b", "target")
    assert (root.names(), root.read("target")) == (["b", "target"], b"a")
