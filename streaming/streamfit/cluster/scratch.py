"""Where an executor keeps temporary files."""

import os


def local_disk() -> str | None:
    """Spark's scratch space is sized for spills, as the system's may not be."""
    folders = (os.environ.get("SPARK_LOCAL_DIRS") or "").split(",")
    return next((folder for folder in folders if folder and os.access(folder, os.W_OK)), None)
