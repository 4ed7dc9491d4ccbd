"""``serve``: checks everything, then starts the query."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession
from pyspark.sql.streaming import StreamingQuery

from ..errors import ConfigError
from ..scorer import Scorer
from ..spark.session import launch_jvm, start_session, under_spark_submit
from ..spark.shipping import is_connect
from .base import Sink, SinkSetup, Source
from .checkpoint import Checkpoint
from .files import FileSource, ParquetSink
from .kafka.connector import with_connector
from .kafka.sink import KafkaSink
from .kafka.source import KafkaSource
from .prometheus import Endpoint
from .query import ServingQuery, Watch
from .redis.queue import RedisSink, RedisSource
from .scoring import Scoring
from .tuning import tuned_for_streams
from .versions.following import ModelVersions

SOURCES: tuple[type[Source], ...] = (KafkaSource, FileSource, RedisSource)
SINKS: tuple[type[Sink], ...] = (KafkaSink, ParquetSink, RedisSink)


def serve(
    model: Scorer | ModelVersions | Any,
    source: Source,
    sink: Sink,
    *,
    checkpoint: str | os.PathLike[str],
    spark: SparkSession | None = None,
    max_batch: int | None = None,
    interval: float = 0,
    until_caught_up: bool = False,
    metrics: int | str | None = None,
) -> StreamingQuery:
    """Score every message of ``source`` into ``sink``, and return the running query.

    ``model`` is a Scorer, anything that Scorer takes, or ``ModelVersions``. ``spark`` is the active session
    unless given; with none, one is started. ``max_batch`` bounds a micro-batch, in messages (in files, for
    files), and ``interval`` is the least number of seconds from one to the next. ``until_caught_up`` ends the
    query once all that waits now is done. ``metrics`` is a port on loopback, or ``host:port``, for Prometheus.
    """
    check_route(source, sink, until_caught_up)
    trigger = _trigger(interval, until_caught_up)
    if max_batch is not None and (not isinstance(max_batch, int) or max_batch < 1):
        raise ConfigError(f"max_batch must be a whole number of 1 or more, got {max_batch!r}")
    spark = _session(spark, source.needs_kafka_connector or sink.needs_kafka_connector)
    with contextlib.ExitStack() as resources:
        messages = source.open(spark, max_batch or source.default_max_batch)
        state = Checkpoint(spark, os.fspath(checkpoint))
        setup = SinkSetup(spark, messages, state, by_batch=isinstance(model, ModelVersions))
        scoring = Scoring(model, setup, sink.open(setup), resources)
        writer = scoring.writer().option("checkpointLocation", os.fspath(checkpoint)).trigger(**trigger)
        endpoint = None
        if metrics is not None:
            endpoint = resources.enter_context(contextlib.closing(Endpoint(metrics, scoring.refusals)))
        with tuned_for_streams(spark, state.root.is_local):
            query = ServingQuery(writer.start(), scoring, resources.pop_all())
    Watch(query, spark, source, sink, endpoint).start()
    return query


def check_route(source: Source, sink: Sink, until_caught_up: bool) -> None:
    for role, end, base, known in ("source", source, Source, SOURCES), ("sink", sink, Sink, SINKS):
        if not isinstance(end, base):
            choices = ", ".join(kind.__name__ for kind in known)
            raise ConfigError(f"{role} must be one of {choices}, got {type(end).__name__}")
    if until_caught_up and not source.can_catch_up:
        raise ConfigError(f"until_caught_up does not work with a {type(source).__name__}, which has no end")
    for _, name in source.places() & sink.places():
        raise ConfigError(f"the job would read its own messages from {name} without end")


def _trigger(interval: float, until_caught_up: bool) -> dict[str, Any]:
    if not 0 <= interval < float("inf"):
        raise ConfigError(f"interval must be 0 or more seconds, got {interval!r}")
    if until_caught_up and interval:
        raise ConfigError("until_caught_up runs batches back to back, so it takes no interval")
    every = f"{round(interval * 1000)} milliseconds"
    return {"availableNow": True} if until_caught_up else {"processingTime": every}


def _session(spark: SparkSession | None, needs_connector: bool) -> SparkSession:
    spark = spark or SparkSession.getActiveSession() or _new_session(needs_connector)
    if is_connect(spark):
        raise ConfigError(
            "serve needs a driver of its own, so run it locally or under spark-submit; over Spark Connect, "
            "call scorer.transform on a streaming DataFrame"
        )
    return spark


def _new_session(needs_connector: bool) -> SparkSession:
    if SparkContext._active_spark_context is not None or "SPARK_REMOTE" in os.environ:
        return SparkSession.builder.getOrCreate()
    jvm_is_up = SparkContext._gateway is not None or under_spark_submit()
    return start_session(launch_jvm(with_connector({}) if needs_connector and not jvm_is_up else {}))
