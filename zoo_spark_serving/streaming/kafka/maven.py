"""Jars from a Maven repository, resolved once by the Ivy that ships with Spark and then cached."""

from __future__ import annotations

import logging
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.sax.saxutils import quoteattr

from ...core.errors import ConfigError
from ...spark.java import find_java
from ...storage.local_folders import cache_folder

log = logging.getLogger(__name__)

CACHE_FORMAT = 1
MIRROR_VARIABLE = "DEFAULT_ARTIFACT_REPOSITORY"
"""The variable by which Spark itself replaces Maven Central."""


def spark_jars_folder() -> Path:
    from pyspark.find_spark_home import _find_spark_home

    return Path(_find_spark_home()) / "jars"


def fetch_jars(coordinate: str, skip_groups: Sequence[str] = ()) -> list[Path]:
    """``group:artifact:version`` and all that it needs to run."""
    folder = cache_folder() / f"jars-v{CACHE_FORMAT}" / coordinate.replace(":", "-")
    if not folder.is_dir():
        log.info("downloading %s to %s (only this once)", coordinate, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            jars = _resolve(coordinate, skip_groups, Path(work))
            try:
                jars.rename(folder)  # The folder appears whole or not at all.
            except OSError:
                if not folder.is_dir():  # Otherwise another process was quicker.
                    raise
    return sorted(folder.glob("*.jar"))


def _resolve(coordinate: str, skip_groups: Sequence[str], work: Path) -> Path:
    group, artifact, version = map(quoteattr, coordinate.split(":"))
    mirror = os.environ.get(MIRROR_VARIABLE)
    (work / "settings.xml").write_text(
        f'<ivysettings><settings defaultResolver="maven"/><caches defaultCacheDir={quoteattr(str(work))}/>'
        f'<resolvers><ibiblio name="maven" m2compatible="true" {f"root={quoteattr(mirror)}" if mirror else ""}/>'
        "</resolvers></ivysettings>"
    )
    (work / "ivy.xml").write_text(
        '<ivy-module version="2.0"><info organisation="local" module="jars"/><dependencies>'
        f'<dependency org={group} name={artifact} rev={version} conf="default->default"/>'
        + "".join(f"<exclude org={quoteattr(skipped)}/>" for skipped in skip_groups)
        + "</dependencies></ivy-module>"
    )
    ivy = next(spark_jars_folder().glob("ivy-*.jar"))
    command = [find_java(8), "-jar", str(ivy), "-settings", "settings.xml", "-ivy", "ivy.xml", "-warn"]
    command += ["-retrieve", "jars/[artifact]-[revision](-[classifier]).[ext]", "-types", "jar", "bundle"]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    if done.returncode:
        causes = [line.strip(" \t:") for line in done.stdout.splitlines() if "#" in line and "::" in line]
        raise ConfigError(
            f"could not download {coordinate} ({'; '.join(causes[:3]) or 'Ivy failed'}). "
            f"To use a Maven mirror, set {MIRROR_VARIABLE} to its URL"
        )
    return work / "jars"
