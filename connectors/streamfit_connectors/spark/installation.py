"""The Spark that PySpark would start, examined without starting it."""

import importlib.util
import os
import re
from pathlib import Path


def spark_defaults() -> dict[str, str]:
    """A setting made in code replaces the one in spark-defaults.conf, so lists there must be carried over."""
    return read_properties(Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf") / "spark-defaults.conf")


def read_properties(file: Path) -> dict[str, str]:
    try:
        text = re.sub(r"\\\r?\n\s*", "", file.read_text(errors="replace"))
    except OSError:
        return {}
    return dict(re.findall(r"^[ \t]*(spark\.[\w.]+)[ \t]*[=: \t][ \t]*(.*?)\s*$", text, re.MULTILINE))


def spark_home() -> Path:
    if home := os.environ.get("SPARK_HOME"):
        return Path(home)
    spec = importlib.util.find_spec("pyspark")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("PySpark is not installed, and SPARK_HOME is not set.")
    return Path(spec.origin).parent
