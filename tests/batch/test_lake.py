"""Real Delta Lake. It has no build for the newest Spark, so `make test-old` runs these."""

import os
import subprocess
import sys

import pyspark
import pytest

from zoo_spark_serving.streaming.kafka.maven import fetch_jars

DELTA = {"3.5": "io.delta:delta-spark_2.12:3.3.2", "4.0": "io.delta:delta-spark_2.13:4.0.1"}
SPARK = pyspark.__version__.rpartition(".")[0]


@pytest.mark.skipif(SPARK not in DELTA, reason="Delta Lake has no build for this Spark; see make test-old")
def test_the_checks_of_lake_py_pass_in_a_session_with_delta(tmp_path):
    settings = {
        "spark.driver.extraClassPath": ":".join(map(str, fetch_jars(DELTA[SPARK]))),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.warehouse.dir": tmp_path / "warehouse",
        "spark.sql.sources.partitionOverwriteMode": "dynamic",
    }
    (tmp_path / "spark-defaults.conf").write_text(
        "".join(f"{key} {value}\n" for key, value in settings.items())
    )
    checks = [os.path.join(os.path.dirname(__file__), "lake.py"), "--basetemp", tmp_path / "checks"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *checks],
        env=os.environ | {"SPARK_CONF_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
