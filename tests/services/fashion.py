"""Fashion-MNIST (Zalando SE, MIT; Xiao, Rasul and Vollgraf, 2017), from Debian's package."""

import gzip
import os
from pathlib import Path

import numpy as np

from tests.services.debian import unpacked

PACKAGE = "dataset-fashion-mnist"
_INSTALLED = Path("/usr/share/datasets/fashion-mnist")


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    """Pixels as rows of 784 bytes, and labels. `part` is "train" or "t10k"."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder() / name).read_bytes()), np.uint8, offset=header)

    return read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784), read(f"{part}-labels-idx1-ubyte.gz", 8)


def csv_lines(pixels: np.ndarray, labels: np.ndarray, after_label: str = ",") -> list[str]:
    digits = np.array([str(number) for number in range(256)], object)
    return [f"{label}{after_label}{','.join(digits[row])}\n" for label, row in zip(labels, pixels, strict=True)]


def folder() -> Path:
    for place in (os.environ.get("FASHION_MNIST"), _INSTALLED):
        if place and Path(place).is_dir():
            return Path(place)
    return unpacked(PACKAGE, "set FASHION_MNIST to a folder with its four .gz files") / _INSTALLED.relative_to("/")
