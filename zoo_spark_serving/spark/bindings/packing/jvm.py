"""Getting Pack.java into a running session. Where any step fails, the columns travel as they are."""

from __future__ import annotations

import functools
import hashlib
import logging
import uuid
import weakref
import zipfile
from importlib import resources

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from ....core.errors import describe
from ...shipping import outbox

log = logging.getLogger(__name__)

_unable: weakref.WeakSet[SparkSession] = weakref.WeakSet()
_jar: dict[str, str] = {}


def pack_function(spark: SparkSession) -> str | None:
    """Its name in SQL."""
    if spark in _unable:
        return None
    catalog, setting = _catalog(), f"spark.sql.catalog.{_catalog()}"
    try:
        if spark.conf.get(setting, None) is None:
            spark.sql(f"ADD JAR '{_compiled(spark)}'")
            spark.conf.set(setting, f"{catalog}.Pack")
            _try_on_an_executor(spark, f"{catalog}.pack")
    except Exception as error:
        log.info("arrays go to Python unpacked, which is slower: %s", describe(error))
        _unable.add(spark)
        spark.conf.unset(setting)
        return None
    return f"{catalog}.pack"


@functools.cache
def _source() -> str:
    return resources.files(__package__).joinpath("Pack.java").read_text("utf-8")


def _catalog() -> str:
    """Also the Java package. A JVM may outlive an upgrade of this one, and must not keep to the old code."""
    return f"zoo_spark_serving_{hashlib.sha256(_source().encode()).hexdigest()[:8]}"


def _compiled(spark: SparkSession) -> str:
    if "path" not in _jar:
        compiler = spark._jvm.org.codehaus.janino.SimpleCompiler()
        compiler.cook(f"package {_catalog()}; {_source()}")
        path = outbox().path / f"{_catalog()}_{uuid.uuid4().hex}.jar"
        with zipfile.ZipFile(path, "w") as jar:
            for name, code in compiler.getBytecodes().items():
                jar.writestr(f"{name.replace('.', '/')}.class", bytes(code))
        _jar["path"] = path.as_uri()
    return _jar["path"]


def _try_on_an_executor(spark: SparkSession, function: str) -> None:
    packed = spark.range(1, 2, 1, 1).select(F.call_function(function, F.array("id"))).collect()[0][0]
    if packed != (1).to_bytes(8, "little"):
        raise ValueError(f"it packs 1 as {packed!r}")
