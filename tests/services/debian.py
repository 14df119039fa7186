"""Unpacks Debian's packages into the user's cache, for machines that do not have them installed. It needs no root."""

import fcntl
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.services.jars import cache_directory
from tests.services.process import ServiceError


def unpacked(package: str, remedy: str) -> Path:
    """The directory that stands for / in the package."""
    target = cache_directory().with_name(package)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_name(f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.is_dir():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                _download(package, Path(scratch), remedy)
                Path(scratch, "root").rename(target)
    return target


def _download(package: str, scratch: Path, remedy: str) -> None:
    if not shutil.which("apt-get"):
        raise ServiceError(f"{package} is needed: {remedy}.")
    (scratch / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
    subprocess.run([*apt, "update"], cwd=scratch, capture_output=True, timeout=300)
    done = subprocess.run([*apt, "download", package], cwd=scratch, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise ServiceError(f"Could not fetch {package}: {remedy}.\n{done.stderr}")
    subprocess.run(["dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch / "root"], check=True)
