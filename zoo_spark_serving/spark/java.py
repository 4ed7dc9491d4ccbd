"""Check for a Java that can run the installed Spark, before Spark fails less clearly."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys


def find_java(minimum: int = 17) -> str:
    """The ``java`` that Spark's scripts would start."""
    from ..errors import ConfigError

    if problem := _problem(minimum):
        raise ConfigError(problem)
    return str(_java())


def _java() -> str | None:
    home = os.environ.get("JAVA_HOME")
    return shutil.which("java", path=os.path.join(home, "bin") if home else None)


def _problem(minimum: int) -> str | None:
    java, home = _java(), os.environ.get("JAVA_HOME")
    version = _major_version(java) if java else None
    if version is not None and version >= minimum:
        return None
    found = "none was found" if version is None else f"found Java {version}"
    where = f" in JAVA_HOME={home}" if home else ""
    return f"Java {minimum} or newer is needed, but {found}{where}; install it with: {_install_command()}"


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
