"""Spark's Kafka connector: which one fits, and how a session gets it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from ...core.errors import ConfigError
from ..tuning import has_class
from .maven import fetch_jars, spark_jars_folder

ARTIFACT = "spark-sql-kafka-0-10"
_PROVIDER = "org.apache.spark.sql.kafka010.KafkaSourceProvider"
_OFFSET_RANGE = "org.apache.spark.sql.kafka010.KafkaOffsetRange"
_USUAL_PACKAGES = ("kafkashaded.org.apache.kafka", "org.apache.kafka")
_GROUPS_THAT_SPARK_HAS = (
    "org.apache.hadoop", "org.slf4j", "org.scala-lang", "org.scala-lang.modules", "org.xerial.snappy",
    "com.google.code.findbugs",
)  # fmt: skip


def coordinate(scala_version: str, spark_version: str) -> str:
    scala = ".".join(scala_version.split(".")[:2])
    # A vendor's build, such as 3.5.1-amzn-0, takes the connector of the release that it is made from.
    release = re.match(r"\d+\.\d+\.\d+(-preview\d*)?", spark_version)
    return f"org.apache.spark:{ARTIFACT}_{scala}:{release[0] if release else spark_version}"


def installed_coordinate() -> str:
    """For the Spark that this process would start, which SPARK_HOME may make another than pyspark's."""
    folder = spark_jars_folder()
    for jar in folder.glob("spark-sql_*.jar"):
        return coordinate(*jar.stem.removeprefix("spark-sql_").split("-", 1))
    raise ConfigError(f"{folder} holds no spark-sql jar, so the Kafka connector cannot be chosen")


def with_connector(settings: Mapping[str, str], local_jars: Sequence[str] = ()) -> dict[str, str]:
    """``settings`` for a session yet to start, with the connector unless they or Spark have one."""
    given = ",".join(settings.get(key, "") for key in ("spark.jars", "spark.jars.packages"))
    if local_jars:
        jars = [jar for path in local_jars for jar in _jars_at(Path(path))]
    elif ARTIFACT in given or any(spark_jars_folder().glob(f"{ARTIFACT}_*")):
        return dict(settings)
    else:
        jars = fetch_jars(installed_coordinate(), _GROUPS_THAT_SPARK_HAS)
    listed = [settings.get("spark.jars"), *(jar.absolute().as_uri() for jar in jars)]
    return {**settings, "spark.jars": ",".join(filter(None, listed))}


def _jars_at(path: Path) -> list[Path]:
    jars = [path] if path.is_file() else sorted(path.glob("*.jar"))
    if not jars:
        raise ConfigError(f"{path} is neither a jar nor a folder with jars")
    return jars


def require_connector(spark: SparkSession) -> str:
    """Returns the Java package of the Kafka client that the connector uses."""
    if has_class(spark, _PROVIDER):
        for package in (_package_in_use(spark), *_USUAL_PACKAGES):
            if package and has_class(spark, f"{package}.clients.admin.AdminClient"):
                return package
    wanted = coordinate(spark._jvm.scala.util.Properties.versionNumberString(), spark.version)
    raise ConfigError(
        f"this Spark was started without its Kafka connector. Pass --packages {wanted} to spark-submit "
        "(or --jars with that artifact and its dependencies), or set spark.jars.packages to it before "
        "the session starts"
    )


def _package_in_use(spark: SparkSession) -> str | None:
    """A vendor may have moved Kafka's classes. The connector's own signatures say where."""
    try:
        loader = spark._jvm.java.lang.Thread.currentThread().getContextClassLoader()
        partition = loader.loadClass(_OFFSET_RANGE).getMethod("topicPartition", None).getReturnType()
    except Py4JError:
        return None
    return str(partition.getName()).removesuffix(".common.TopicPartition")
