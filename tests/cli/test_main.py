import contextlib
import subprocess
import sys

import pytest

from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.spark.java import check_java_suits, find_java


def test_help_lists_the_commands_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "zoo_spark_serving", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"demo", "score", "stream", "inspect", "dev-broker"} <= set(result.stdout.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "zoo_spark_serving.cli.main" in imported
    assert not imported & {"torch", "pyspark", "pandas", "sklearn"}


def pretend_java(version, home, monkeypatch):
    if version:
        java = home / "bin" / "java"
        java.parent.mkdir(exist_ok=True)
        java.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
        java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(home))


@pytest.mark.parametrize(
    ("spark", "suits"),
    [("3.5.2", [8, 11, 17]), ("4.0.0", [17, 21]), ("4.1.1", [17, 21]), ("4.3.0.dev1", [17, 21, 25])],
)
def test_each_spark_has_its_javas(tmp_path, monkeypatch, spark, suits):
    for java in (8, 11, 17, 21, 25):
        pretend_java(f"{java}.0.1", tmp_path, monkeypatch)
        with (
            contextlib.nullcontext()
            if java in suits
            else pytest.raises(ConfigError, match=f"found Java {java}")
        ):
            check_java_suits(spark)


@pytest.mark.parametrize(
    ("version", "found"),
    [(None, "none was found"), ("1.8.0_392", "found Java 8"), ("11.0.2", "found Java 11")],
)
def test_missing_or_old_java_gets_one_line(tmp_path, monkeypatch, version, found):
    pretend_java(version, tmp_path, monkeypatch)
    with pytest.raises(ConfigError, match=f"^Java 17 or newer is needed, but {found}.*install it with: .+$"):
        find_java()
