"""Spark settings that suit a stream, for our query alone and only where the user has chosen nothing."""

from __future__ import annotations

import contextlib

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from ..spark.session import spark_settings

_ROWS_PER_TRANSFER = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MANAGER = "spark.sql.streaming.checkpointFileManagerClass"
_PLAIN_MANAGERS = tuple(
    f"org.apache.spark.sql.execution.streaming.{package}FileSystemBasedCheckpointFileManager"
    for package in ("checkpointing.", "")
)


def tuned_for_streams(spark: SparkSession, local_checkpoint: bool) -> contextlib.AbstractContextManager[None]:
    """A query that starts in this block keeps the settings; the session gets its own back."""
    # A task's share of a micro-batch would be one transfer, with Python and the JVM each waiting for the other.
    wanted = {_ROWS_PER_TRANSFER: "1024"}
    if local_checkpoint:
        # On a local disk, the usual manager starts several processes for each rename, twice in every batch.
        for name in _PLAIN_MANAGERS:
            if has_class(spark, name):
                wanted[_MANAGER] = name
    chosen = spark._jsparkSession.sessionState().newHadoopConf()
    return spark_settings(spark, {key: value for key, value in wanted.items() if chosen.get(key) is None})


def has_class(spark: SparkSession, name: str) -> bool:
    try:
        spark._jvm.java.lang.Thread.currentThread().getContextClassLoader().loadClass(name)
    except Py4JJavaError:
        return False
    return True
