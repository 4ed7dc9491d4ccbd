"""Checking for a Java that can run the installed Spark, before Spark fails less clearly."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys

# From each Spark version on: the oldest Java that it starts on, and the first that it fails on.
# Spark 3.5's Arrow cannot allocate on Java 21. Until 4.2, Hadoop's login needs a call that Java 24 removed.
_JAVA_FOR_SPARK = {(0, 0): (8, 21), (4, 0): (17, 24), (4, 2): (17, None)}


def find_java(minimum: int = 17) -> str:
    """The ``java`` that Spark's scripts would start."""
    _require(minimum)
    return str(_java())


def check_java_suits(spark: str) -> None:
    """Raises unless this version of Spark runs on the Java that it would start."""
    release = tuple(map(int, spark.split(".")[:2]))
    oldest, too_new = _JAVA_FOR_SPARK[max(start for start in _JAVA_FOR_SPARK if start <= release)]
    _require(oldest, too_new, spark)


def _require(minimum: int, too_new: int | None = None, spark: str = "") -> None:
    from ..core.errors import ConfigError

    if problem := _problem(minimum, too_new, spark):
        raise ConfigError(problem)


def _java() -> str | None:
    home = os.environ.get("JAVA_HOME")
    return shutil.which("java", path=os.path.join(home, "bin") if home else None)


def _problem(minimum: int, too_new: int | None = None, spark: str = "") -> str | None:
    java, home = _java(), os.environ.get("JAVA_HOME")
    version = _major_version(java) if java else None
    where = f" in JAVA_HOME={home}" if home else ""
    if version is None or version < minimum:
        found = "none was found" if version is None else f"found Java {version}"
        return f"Java {minimum} or newer is needed, but {found}{where}; install it with: {_install_command()}"
    if too_new and version >= too_new:
        return (
            f"Spark {spark} fails on Java {too_new} and newer, but found Java {version}{where}; "
            "install Java 17, and set JAVA_HOME to it"
        )
    return None


def _major_version(java: str) -> int | None:
    result = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace")
    # Java 8 calls itself 1.8.
    match = re.search(r'version "(?:1\.)?(\d+)', result.stderr + result.stdout)
    return int(match[1]) if match else None


def _install_command() -> str:
    if sys.platform == "darwin":
        return "brew install --cask temurin@17"
    if sys.platform == "win32":
        return "winget install EclipseAdoptium.Temurin.17.JRE"
    if shutil.which("dnf"):
        return "sudo dnf install java-21-openjdk-headless"
    return "sudo apt-get install default-jre-headless"


# The Makefile runs this file before anything is installed, so its imports are the standard library's.
if __name__ == "__main__":
    sys.exit(_problem(17))
