"""Fashion-MNIST (Zalando SE, MIT; Xiao, Rasul and Vollgraf, 2017), from Debian's package."""

import gzip
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.services.jars import cache_directory
from tests.services.process import ServiceError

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
    cached = cache_directory().with_name("fashion-mnist")
    for place in (os.environ.get("FASHION_MNIST"), _INSTALLED, cached):
        if place and Path(place).is_dir():
            return Path(place)
    if not shutil.which("apt-get"):
        raise ServiceError("Fashion-MNIST is needed: set FASHION_MNIST to a folder with its four .gz files.")
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
        _unpack_package(Path(scratch))
        Path(scratch, *_INSTALLED.parts[1:]).rename(cached)
    return cached


def _unpack_package(scratch: Path) -> None:
    """With package lists of its own, so that it needs no root."""
    (scratch / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
    subprocess.run([*apt, "update"], cwd=scratch, capture_output=True, timeout=300)
    done = subprocess.run([*apt, "download", PACKAGE], cwd=scratch, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise ServiceError(f"Could not fetch {PACKAGE}; set FASHION_MNIST to a folder with its files.\n{done.stderr}")
    subprocess.run(["dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch], check=True)
