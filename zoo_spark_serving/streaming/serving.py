"""``serve``: checks its arguments, and starts the job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession
from pyspark.sql.streaming import StreamingQuery

from ..scorer import Scorer
from ..spark.session import launch_jvm, start_session, under_spark_submit
from .base import Sink, Source
from .files.sink import ParquetSink
from .files.source import FileSource
from .job import StreamJob
from .kafka.connector import with_connector
from .kafka.sink import KafkaSink
from .kafka.source import KafkaSource
from .redis.queue import RedisSink, RedisSource
from .scoring.preparing import Prepare
from .scoring.selection import Fields
from .tables import TableSink
from .versions.folder import ModelVersions

SOURCES: tuple[type[Source], ...] = (KafkaSource, FileSource, RedisSource)
SINKS: tuple[type[Sink], ...] = (KafkaSink, ParquetSink, TableSink, RedisSink)
"""Those that the command offers."""


def serve(
    model: Scorer | ModelVersions | Any,
    source: Source,
    sink: Sink,
    *,
    checkpoint: str | os.PathLike[str],
    fields: Fields | None = None,
    optional: Sequence[str] | None = None,
    keep: Fields | None = None,
    prepare: Prepare | None = None,
    spark: SparkSession | None = None,
    max_batch: int | None = None,
    interval: float = 0,
    until_caught_up: bool = False,
    metrics: int | str | None = None,
    stall_seconds: float | None = None,
) -> StreamingQuery:
    """Score every message of ``source`` into ``sink``, and return the running query.

    For example::

        serve("model", KafkaSource(servers, "in"), KafkaSink(servers, "out"), checkpoint="state")

    Args:
        model: A Scorer, anything that Scorer takes, or ``ModelVersions`` for live updates.
        source: A ``KafkaSource``, ``RedisSource``, ``FileSource``, or your own ``Source``.
        sink: A ``KafkaSink``, ``RedisSink``, ``ParquetSink``, ``TableSink``, ``ForeachBatchSink``, or your
            own ``Sink``.
        checkpoint: The folder that holds the job's progress; one for each job.
        fields: The model's inputs in each event: one field, a list of numbers that make a vector, or ``{model
            input: field}``. ``"user.age"`` is nested, and a field may be an object that holds them all.
        optional: The fields that an event may lack. They then count as missing values, as a null does.
        keep: Fields to copy into the answer.
        prepare: A function from DataFrame to DataFrame that runs before the scoring, such as a filter or a
            join.
        spark: By default the active session. With none, one is started.
        max_batch: The most messages in a micro-batch; for files, the most files.
        interval: The least number of seconds from one micro-batch to the next.
        until_caught_up: End the query once all that waits now is done.
        metrics: A port on loopback, or ``"host:port"``, for Prometheus, ``/healthz`` and ``/readyz``.
        stall_seconds: The job counts as stalled when messages have waited this long and no batch has
            finished.
    """
    job = StreamJob(
        source,
        sink,
        checkpoint,
        fields,
        keep,
        prepare,
        max_batch,
        interval,
        until_caught_up,
        metrics,
        stall_seconds,
        optional,
    )
    with contextlib.ExitStack() as resources:
        monitor = resources.enter_context(contextlib.closing(job.monitor()))
        spark = spark or SparkSession.getActiveSession() or _new_session(job.needs_kafka_connector)
        return job.start(model, spark, monitor, resources)


def _new_session(needs_connector: bool) -> SparkSession:
    if SparkContext._active_spark_context is not None or "SPARK_REMOTE" in os.environ:
        return SparkSession.builder.getOrCreate()
    jvm_is_up = SparkContext._gateway is not None or under_spark_submit()
    return start_session(launch_jvm(with_connector({}) if needs_connector and not jvm_is_up else {}))
