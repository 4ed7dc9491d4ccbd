"""``serve``: checks everything, then starts the query."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from pyspark.sql import SparkSession

from ..errors import ConfigError
from ..scorer import Scorer
from ..spark.settings import tune
from .base import Setting, Sink, Source
from .checkpoint import Checkpoint
from .connector import with_connector
from .kafka_sink import KafkaSink
from .kafka_source import KafkaSource
from .prometheus import Endpoint
from .query import ServingQuery, Watch
from .redis_queue import RedisSource
from .scoring import FixedScoring, FollowingScoring, Scoring
from .tuning import tuned_for_streams
from .versions import Follower, ModelVersions

if TYPE_CHECKING:
    from pyspark.sql.streaming import StreamingQuery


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
    spark = _session(spark, uses_kafka(source, sink))
    messages = source.open(spark, max_batch or source.default_max_batch)
    state = Checkpoint(spark, os.fspath(checkpoint))
    output = sink.open(Setting(spark, messages, state, by_batch=isinstance(model, ModelVersions)))
    with contextlib.ExitStack() as resources:
        scoring: Scoring
        if isinstance(model, ModelVersions):
            follower = resources.enter_context(contextlib.closing(Follower(spark, model, state)))
            scoring = FollowingScoring(follower, model.poll_seconds, messages, output)
        else:
            scoring = FixedScoring(model if isinstance(model, Scorer) else Scorer(model), messages, output)
        writer = scoring.writer().option("checkpointLocation", os.fspath(checkpoint)).trigger(**trigger)
        endpoint = None
        if metrics is not None:
            endpoint = resources.enter_context(contextlib.closing(Endpoint(metrics, scoring.refusals)))
        with tuned_for_streams(spark, state.root.is_local):
            query = ServingQuery(writer.start(), scoring, resources.pop_all())
    Watch(query, spark, source, sink, endpoint).start()
    return query


def uses_kafka(source: Source, sink: Sink) -> bool:
    return isinstance(source, KafkaSource) or isinstance(sink, KafkaSink)


def check_route(source: Source, sink: Sink, until_caught_up: bool) -> None:
    if not isinstance(source, Source):
        raise ConfigError(
            f"source must be a KafkaSource, RedisSource or FileSource, got {type(source).__name__}"
        )
    if not isinstance(sink, Sink):
        raise ConfigError(f"sink must be a KafkaSink, RedisSink or ParquetSink, got {type(sink).__name__}")
    if until_caught_up and isinstance(source, RedisSource):
        raise ConfigError("until_caught_up works with Kafka and files, not with Redis")
    if isinstance(source, KafkaSource) and isinstance(sink, KafkaSink):
        written = (sink.topic, sink.dead_letter_topic) if source.servers == sink.servers else ()
        if source.topic in written:
            raise ConfigError(f"the job would read its own messages from topic {source.topic!r} without end")


def _trigger(interval: float, until_caught_up: bool) -> dict[str, Any]:
    if not 0 <= interval < float("inf"):
        raise ConfigError(f"interval must be 0 or more seconds, got {interval!r}")
    if until_caught_up and interval:
        raise ConfigError("until_caught_up runs batches back to back, so it takes no interval")
    return (
        {"availableNow": True}
        if until_caught_up
        else {"processingTime": f"{round(interval * 1000)} milliseconds"}
    )


def _session(spark: SparkSession | None, needs_connector: bool) -> SparkSession:
    spark = spark or SparkSession.getActiveSession() or _new_session(needs_connector)
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise ConfigError(
            "serve needs a driver of its own, so run it locally or under spark-submit; over Spark Connect, "
            "call scorer.transform on a streaming DataFrame"
        )
    return spark


def _new_session(needs_connector: bool) -> SparkSession:
    from pyspark import SparkConf, SparkContext

    if SparkContext._active_spark_context is not None or "SPARK_REMOTE" in os.environ:
        return SparkSession.builder.getOrCreate()
    jvm_is_up = SparkContext._gateway is not None or "PYSPARK_GATEWAY_PORT" in os.environ
    settings = with_connector({}) if needs_connector and not jvm_is_up else {}
    # Only a running JVM can tell what spark-defaults.conf sets.
    SparkContext._ensure_initialized(conf=SparkConf(loadDefaults=False).setAll(list(settings.items())))
    tune(conf := SparkConf())
    return SparkSession.builder.config(conf=conf).getOrCreate()
