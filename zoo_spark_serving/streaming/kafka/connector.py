"""Spark's Kafka connector: this chooses the one that fits this Spark, downloads it from Maven, and mends a fault in it.

Ivy, which comes with Spark, resolves the dependencies. The jars then stay in the user's cache.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.sax.saxutils import quoteattr

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession
from pyspark.sql.streaming import StreamingQuery

from ...core.errors import ConfigError
from ...spark.java import find_java
from ...storage.local_folders import cache_folder

log = logging.getLogger(__name__)

CACHE_FORMAT = 1
MIRROR_VARIABLE = "DEFAULT_ARTIFACT_REPOSITORY"
"""Spark itself reads a replacement for Maven Central from this environment variable."""
ARTIFACT = "spark-sql-kafka-0-10"
_PROVIDER = "org.apache.spark.sql.kafka010.KafkaSourceProvider"
_OFFSET_RANGE = "org.apache.spark.sql.kafka010.KafkaOffsetRange"
_INITIALIZATION_MILLISECONDS = 60_000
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
    """The Maven coordinate of the connector for the Spark that this process would start.

    If SPARK_HOME is set, that may not be the Spark that comes with pyspark.
    """
    folder = spark_jars_folder()
    for jar in folder.glob("spark-sql_*.jar"):
        return coordinate(*jar.stem.removeprefix("spark-sql_").split("-", 1))
    raise ConfigError(f"{folder} holds no spark-sql jar, so the Kafka connector cannot be chosen")


def with_connector(settings: Mapping[str, str], local_jars: Sequence[str] = ()) -> dict[str, str]:
    """Adds the connector's jars to the settings of a new session, unless the settings or Spark already have it."""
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
    """Raises unless the session has the connector. Returns the Java package of the Kafka client that it uses."""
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
    """Returns the Java package of the connector's Kafka client, or None if it cannot be found out.

    A vendor may have renamed the package. The return type of one of the connector's methods shows the name.
    """
    try:
        loader = spark._jvm.java.lang.Thread.currentThread().getContextClassLoader()
        partition = loader.loadClass(_OFFSET_RANGE).getMethod("topicPartition", None).getReturnType()
    except Py4JError:
        return None
    return str(partition.getName()).removesuffix(".common.TopicPartition")


def has_class(spark: SparkSession, name: str) -> bool:
    try:
        spark._jvm.java.lang.Thread.currentThread().getContextClassLoader().loadClass(name)
    except Py4JJavaError:
        return False
    return True


def spark_jars_folder() -> Path:
    return Path(_find_spark_home()) / "jars"


def fetch_jars(coordinate: str, skip_groups: Sequence[str] = ()) -> list[Path]:
    """Gives the jar of ``group:artifact:version`` and those of its dependencies. They are downloaded only once."""
    folder = cache_folder() / f"jars-v{CACHE_FORMAT}" / coordinate.replace(":", "-")
    if not folder.is_dir():
        log.info("downloading %s to %s (only this once)", coordinate, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            jars = _resolve(coordinate, skip_groups, Path(work))
            try:
                jars.rename(folder)  # The folder appears whole or not at all.
            except OSError:
                if not folder.is_dir():  # If it exists, another process has finished the same download.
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


def keep_running_after_a_replay(spark: SparkSession, query: StreamingQuery) -> None:
    """Works around SPARK-55271, a fault that came into the connector with Spark 4.1 and is gone in 4.3.

    A replayed batch does not ask Kafka for the latest offsets. The connector then finds them null when it reports its
    metrics, and that ends the query. So it gets an empty map here, which it replaces when it plans the next batch.
    """
    if not spark.version.startswith(("4.1.", "4.2.")):
        return
    with contextlib.suppress(Py4JError):  # The query may have failed already, or the connector be a vendor's.
        execution = query._jsq.streamingQuery()
        execution.awaitInitialization(_INITIALIZATION_MILLISECONDS)
        stream = execution.sources().head()
        latest = stream.getClass().getDeclaredField("latestPartitionOffsets")
        latest.setAccessible(True)
        if latest.get(stream) is None:
            latest.set(stream, spark._jvm.PythonUtils.toScalaMap({}))
