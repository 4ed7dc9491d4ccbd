"""Spark settings for the sessions that this package creates. benchmarks.settings measures the candidates."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

DAEMON = f"{__package__}.daemon"
_WHERE = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


def is_local(master: str | None) -> bool:
    """Spark runs locally where no master is set."""
    return master is None or master.partition("[")[0] == "local"


def tune(conf: Any) -> None:
    """Add to a ``SparkConf`` what helps and was not set."""
    if is_local(conf.get("spark.master", None)) and _workers_have_this_package():
        conf.setIfMissing("spark.python.daemon.module", DAEMON)


def _workers_have_this_package() -> bool:
    """The daemon starts before ``--py-files`` arrive, and without it no Python task would run."""
    if sys.platform != "linux":  # macOS does not promise that its frameworks survive a fork
        return False
    command = [os.environ.get("PYSPARK_PYTHON", "python3"), "-E", "-c", _WHERE, __name__]
    try:
        found = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()
        return os.path.samefile(found, __file__)
    except (OSError, subprocess.TimeoutExpired):
        return False
