"""Writes safetensors files piece by piece, and reads a full checkpoint with its deltas tensor by tensor."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open

from streamfit.store.deltas import KINDS, ROWS, chain

_TYPE_LETTERS = {"f": "F", "i": "I", "u": "U", "c": "C"}


class TensorFile:
    """The bytes of a safetensors file, as views of its arrays. The library would copy them all to write one."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        header, contents, end = {}, [], 0
        for name, array in sorted(arrays.items(), key=lambda each: (-each[1].itemsize, each[0])):  # keeps them aligned
            dtype = "BOOL" if array.dtype == bool else f"{_TYPE_LETTERS[array.dtype.kind]}{8 * array.itemsize}"
            header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
            contents.append(np.asarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8))
            end += array.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._contents = [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), *contents]
        self.size = 8 + len(text) + end

    def read(self, start: int, size: int) -> bytes | memoryview:
        """Copies only a stretch that spans several tensors."""
        pieces = []
        for content in self._contents:
            if piece := content[max(start, 0) : max(start + size, 0)].data:
                pieces.append(piece)
            start -= len(content)
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)


class StoredTensors(Mapping[str, np.ndarray]):
    """The tensors in a commit's parts, which are local files. A look-up reads one tensor, and applies its deltas."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        chains = [[files[name] for name in chain(files, kind)] for kind in KINDS]
        # A delta names every tensor, so one that it lacks, as of a metric that was dropped, is gone.
        self._chains = {name: paths for paths in chains for name in _names(paths[-1]) if not name.endswith(ROWS)}

    def __getitem__(self, name: str) -> np.ndarray:
        changes: list[Sequence[np.ndarray]] = []
        for path in reversed(self._chains[name]):
            with safe_open(path, "numpy") as file:
                values, names = file.get_tensor(name), file.keys()
                if name + ROWS not in names:
                    break
                changes.append((file.get_tensor(name + ROWS), values))
        for rows, changed in reversed(changes):
            values[rows] = changed
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._chains

    def __iter__(self) -> Iterator[str]:
        return iter(self._chains)

    def __len__(self) -> int:
        return len(self._chains)


def _names(path: Path) -> list[str]:
    with safe_open(path, "numpy") as file:
        return file.keys()
