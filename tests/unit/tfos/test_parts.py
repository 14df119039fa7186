import os
import subprocess
import sys

import pytest

from streamfit import ConfigError
from streamfit.tfos import gpu_info
from streamfit.tfos.alias import MODULES, write_alias
from streamfit.tfos.node import synced
from streamfit.tfos.pipeline import HasBatchSize, HasSteps, Namespace, TFParams


def test_the_archive_gives_the_very_modules_under_the_old_name(tmp_path):
    write_alias(tmp_path / "tfspark.zip")
    check = f"""
import sys, tensorflowonspark
from tensorflowonspark import {", ".join(MODULES)}
from tensorflowonspark.pipeline import TFModel
import streamfit.tfos.TFNode
assert TFNode is streamfit.tfos.TFNode and "tensorflow" not in sys.modules
print(tensorflowonspark.__version__)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "tfspark.zip")}

    assert subprocess.check_output([sys.executable, "-c", check], env=environment, text=True) == "2.2.5\n"


def test_params_replace_arguments_of_their_names():
    class Stage(TFParams, HasBatchSize, HasSteps):
        args = Namespace({"a": 1, "steps": 5})

    stage = Stage().setBatchSize(10).setSteps(100)

    assert stage.merge_args_params() == Namespace({"a": 1, "batch_size": 10, "steps": 100})
    assert (stage.getSteps(), stage.args.steps, "a" in stage.args) == (100, 5, True)
    assert Namespace(["--a", "1"]).argv == ["--a", "1"]


def test_neighbours_get_different_free_gpus(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\ncase $1 in *apps*) echo GPU-b;; *) printf '0, GPU-a\\n1, GPU-b\\n2, GPU-c\\n';; esac\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    assert gpu_info.is_gpu_available()
    assert [gpu_info.get_gpus(1, neighbour) for neighbour in (0, 1)] == ["0", "2"]
    with pytest.raises(ConfigError, match="need 3 free GPUs, and it has 2"):
        gpu_info.get_gpus(1, 2)


class Remote(dict):
    def names(self, location):
        return list(self)

    def read(self, location, name):
        return self[name]

    def write(self, location, name, data):
        self[name] = data

    def delete(self, location, name):
        del self[name]


def test_a_directory_is_not_sent_in_mid_checkpoint_and_a_growing_log_does_not_hold_it_up(tmp_path, monkeypatch):
    remote = Remote(model=b"old")
    folder = synced.SyncedFolder(remote, "hdfs://host/a", tmp_path)
    remote["another node's"] = b"file"

    (tmp_path / "model").write_bytes(b"ha")
    monkeypatch.setattr(synced.time, "sleep", lambda _: (tmp_path / "model").write_bytes(b"half and whole"))
    folder.sync(quiet_seconds=1)
    assert remote["model"] == b"old"

    monkeypatch.setattr(synced.time, "sleep", lambda _: (tmp_path / "events.out.tfevents.1").touch())
    folder.sync(quiet_seconds=1)
    assert remote == {"model": b"half and whole", "another node's": b"file"}
