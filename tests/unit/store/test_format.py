"""The stored form of a manifest and of its tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from streamfit.protocol.errors import ConfigError
from streamfit.store.manifest import DamagedCommit, Manifest
from streamfit.store.tensor_files import TensorFile

FIXTURES = sorted(Path(__file__).parents[2].glob("fixtures/format_*/checkpoint/commits/000000000003.json"))


@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: file.parts[-4])
def test_a_commit_of_any_format_is_written_as_format_3_with_nothing_lost(file):
    old = Manifest.from_bytes(file.read_bytes(), "here")

    stored = json.loads(old.to_bytes())

    assert (stored["format_version"], list(stored["positions"]), list(stored["models"])) == (
        3,
        ["source"],
        ["champion"],
    )
    assert stored["models"]["champion"]["parts"]["model"]["sha256"] == old.parts["model"].sha256
    assert Manifest.from_bytes(old.to_bytes(), "here") == old.model_copy(update={"format_version": 3})


def test_a_commit_with_a_second_source_is_refused_and_one_with_no_model_is_damaged():
    stored = json.loads(Manifest().to_bytes())

    with pytest.raises(ConfigError, match=r"clicks.*Upgrade"):
        Manifest.from_bytes(json.dumps(stored | {"positions": {"source": {}, "clicks": {}}}).encode(), "here")
    with pytest.raises(DamagedCommit, match="it has no 'champion'"):
        Manifest.from_bytes(json.dumps(stored | {"models": {}}).encode(), "here")


@pytest.mark.parametrize("piece", [1, 7, 1 << 20])
def test_the_library_reads_a_file_that_was_written_in_pieces(piece):
    kinds = ("bool", "int8", "uint8", "uint16", "float16", "int32", "uint32", "float32", "int64", "float64")
    arrays = {kind: np.arange(3).astype(kind) for kind in kinds}
    arrays |= {"größe/0": np.array(2.5), "empty": np.zeros((0, 4)), "turned": np.arange(6).reshape(2, 3).T}
    file = TensorFile(arrays)

    found = safetensors.numpy.load(b"".join(file.read(start, piece) for start in range(0, file.size, piece)))

    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
