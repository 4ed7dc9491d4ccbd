"""``serve`` and the job behind it: checks the arguments, opens the source, model and sink, and starts the query."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession
from pyspark.sql.streaming import StreamingQuery

from ..batch.profiling import Sketching, makes_profiles, saved_profile
from ..core.errors import ConfigError, Retryable
from ..core.tracebacks import public_call
from ..reports.run import Report
from ..scorer import Scorer, planner_of
from ..spark.session import is_connect, launch_jvm, spark_settings, start_session, under_spark_submit
from .base import Messages, Sink, SinkSetup, Source
from .checkpoint import Checkpoint
from .error_limits import ErrorLimits
from .files import FileSource
from .flow import Flow
from .kafka.connector import has_class, with_connector
from .kafka.sink import KafkaSink
from .kafka.source import KafkaSource
from .monitoring import StatusReporter
from .prepare import Prepare, prepared
from .query import QueryPoller, ServingQuery
from .redis.queue import RedisSink, RedisSource
from .selection import Fields, Selection
from .tables import ParquetSink, TableSink
from .versions import FixedModel, VersionProvider
from .versions.folder import ModelVersions
from .versions.following import FolderFollower

log = logging.getLogger(__name__)

SOURCES: tuple[type[Source], ...] = (KafkaSource, FileSource, RedisSource)
SINKS: tuple[type[Sink], ...] = (KafkaSink, ParquetSink, TableSink, RedisSink)
"""The sources and sinks that the ``stream`` command offers."""


@public_call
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
    baseline: Report | str | os.PathLike[str] | None = None,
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
        baseline: A batch job's report, or the JSON file that it was saved as, for the drift among the ``metrics``.
            By default the stream's first messages are the baseline.

    It needs a driver of its own, so it does not run under Spark Connect. It logs to the logger
    ``zoo_spark_serving``.

    Fields:
        ``items.0`` is a list's first entry, and backticks keep a dot in a key. A table model finds its own columns,
        in the event or in the one object that ``fields`` names. Text where a number is wanted is an error, even
        ``"12.5"``. A null is an error unless the model takes missing values, and an absent field is an error unless
        it is ``optional``. A time with a zone is given in ``spark.sql.session.timeZone``, and a bare number is no
        time. A value that cannot be read matters only in a field that the job uses.

        ``keep`` also takes ``{name: field}``. A nested field goes by the last part of its name, and an absent one
        is null. Kept fields have their own types in Kafka's JSON answers, and are text in Parquet, tables and Avro.

    Preparing:
        ``prepare`` gets the source's columns and ``event``, which is the message as JSON text. It must keep the
        source's columns, and may join static tables. ``fields`` and ``keep`` may name the columns that it adds. A
        message that it drops gets no answer and no dead letter, and a join that matches twice gives two answers. An
        expression that raises fails the query, so use ``try_cast``.

    Results as rows:
        Parquet, a table and a function get a row for each message. It has the result columns, the kept fields, the
        ``source_*`` columns, and for a failure its ``original`` bytes. Without ``fields``, a message may hold many
        instances, so ``prediction`` is an array with an entry for each.

    Metrics:
        Each name starts with ``zoo_spark_serving_``. The same counts are in
        ``query.lastProgress["observedMetrics"]["scoring"]``.

        - ``rows_total``, ``errors_total{stage}`` and ``not_finite_total`` count messages, failures, and answers
          with a NaN or an infinity.
        - ``batch_seconds`` and ``work_seconds_total{phase}`` time the micro-batches, and the loading, decoding and
          model in them.
        - ``lag_messages``, ``state{state}``, ``last_batch_timestamp_seconds`` and ``restarts_total`` show the job's
          health. Lag is unknown for files.
        - ``drift{column}`` and ``unknown_categories{column}`` describe the recent messages. Drift never stops a
          stream.
        - ``absent_fields_total{field}`` and ``cut_texts_total`` count absent fields and texts that were cut.
        - ``left_out_total`` and ``lost_messages_total`` count the messages that ``prepare`` dropped, and that
          retention deleted.
        - ``input_tokens_total``, ``output_tokens_total``, ``requests_total``, ``retries_total`` and
          ``cached_total`` are for a costly model.
        - ``model_info{version}``, ``versions_refused`` and ``versions_rolled_back`` follow the model's versions.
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
        baseline,
    )
    with contextlib.ExitStack() as resources:
        resources.callback(job.close)
        spark = spark or SparkSession.getActiveSession() or _new_session(job.needs_kafka_connector)
        return job.start(model, spark, resources)


@dataclass
class StreamJob:
    """The arguments of ``serve``. The command starts a job's query again after a failure, so a job also holds
    what must outlast a query: the counts of recent failures, and the metrics endpoint."""

    source: Source
    sink: Sink
    checkpoint: str | os.PathLike[str]
    fields: Fields | None = None
    keep: Fields | None = None
    prepare: Prepare | None = None
    max_batch: int | None = None
    interval: float = 0
    until_caught_up: bool = False
    metrics: int | str | None = None
    stall_seconds: float | None = None
    optional: Fields | None = None
    baseline: Any = None

    def __post_init__(self) -> None:
        self._check_arguments()
        self.needs_kafka_connector = self.source.needs_kafka_connector or self.sink.needs_kafka_connector
        baseline = None if self.baseline is None else saved_profile(self.baseline)
        self.reporter = StatusReporter(self.metrics, self.stall_seconds, self.interval, baseline)
        self._limits = ErrorLimits()

    def close(self) -> None:
        self.reporter.close()

    def start(
        self, model: Any, spark: SparkSession, resources: contextlib.ExitStack | None = None
    ) -> ServingQuery:
        """Starts a query. ``resources``, and all that is opened here, are closed when the query ends."""
        if is_connect(spark):
            raise ConfigError(
                "serve needs a driver of its own, so run it locally or under spark-submit; over Spark Connect, "
                "call scorer.transform on a streaming DataFrame"
            )
        with resources or contextlib.ExitStack() as opened:
            messages = self.source.open(spark, self.max_batch or self.source.default_max_batch)
            checkpoint = Checkpoint(spark, os.fspath(self.checkpoint))
            self.source.check_apart(spark, self.sink, checkpoint)
            has_claim = opened.enter_context(checkpoint.claimed())
            route = self._checked_route(checkpoint)
            tracker = opened.enter_context(contextlib.closing(self.source.track(spark, checkpoint)))
            _check_registry(messages, checkpoint)

            messages = messages if self.prepare is None else prepared(messages, self.prepare)
            versions = opened.enter_context(contextlib.closing(self._versions(model, spark, checkpoint)))
            selection = self._selection(messages, versions.newest().scorer)
            output = self.sink.open(
                SinkSetup(
                    spark,
                    selection.messages,
                    checkpoint,
                    not versions.is_fixed,
                    selection.kept(),
                    self.source,
                )
            )
            drift, sketching = self.reporter.drift, None
            if drift and makes_profiles(spark, is_needed=self.baseline is not None):
                sketching = Sketching.into(spark, drift)
            flow = Flow(versions, selection, output, self._limits, sketching)
            writer = flow.writer().option("checkpointLocation", os.fspath(self.checkpoint))

            if not route.items() <= checkpoint.route.read().items():
                checkpoint.route.save(route)
            output.starting()
            with tuned_for_streams(spark, checkpoint.root.is_local):
                query = ServingQuery(writer.trigger(**self._trigger()).start(), flow)
            tracker.query_started(spark, query)
            poller = QueryPoller(query, flow, tracker, self.reporter, has_prepare=self.prepare is not None)
            poller.start(spark, [self.source, self.sink], output, has_claim, opened.pop_all())
        return query

    def _check_arguments(self) -> None:
        most, stall = self.max_batch, self.stall_seconds
        for given, kind in (self.source, Source), (self.sink, Sink):
            if not isinstance(given, kind):
                name, got = kind.__name__, type(given).__name__
                raise ConfigError(f"{name.lower()} must be a {name}, such as Kafka{name}, got {got}")
        if self.until_caught_up and not self.source.can_catch_up:
            name = type(self.source).__name__
            raise ConfigError(f"until_caught_up does not work with a {name}, which has no end")
        if not 0 <= self.interval < math.inf:
            raise ConfigError(f"interval must be 0 or more seconds, got {self.interval!r}")
        if self.until_caught_up and self.interval:
            raise ConfigError("until_caught_up runs batches back to back, so it takes no interval")
        if most is not None and (not isinstance(most, int) or most < 1):
            raise ConfigError(f"max_batch must be a whole number of 1 or more, got {most!r}")
        if self.baseline is not None and self.metrics is None:
            raise ConfigError(
                "a stream shows its drift among its metrics, so baseline needs metrics (--metrics)"
            )
        if stall is not None and not (isinstance(stall, numbers.Real) and float(stall) > 0):
            raise ConfigError(f"stall_seconds must be more than 0, got {stall!r}")

    def _checked_route(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Names the kinds of source and sink. They may not change, since a new sink would lack the earlier batches."""
        route = {"source": type(self.source).__name__, "sink": type(self.sink).__name__}
        before = {} if checkpoint.is_new() else checkpoint.route.read()
        for end, kind in route.items():
            if before and before[end] != kind:
                option = end == "sink" and self.source.how_to_go_on(checkpoint)
                raise ConfigError(
                    f"the checkpoint {checkpoint.root} belongs to a job with a {before[end]}, and this one has a "
                    f"{kind}. Give it a new checkpoint{f'; to skip what is done, add {option}' if option else ''}"
                )
        return route

    def _versions(self, model: Any, spark: SparkSession, checkpoint: Checkpoint) -> VersionProvider:
        if isinstance(model, ModelVersions):
            return FolderFollower(spark, model, checkpoint, self.reporter.version_counts)
        return FixedModel(model if isinstance(model, Scorer) else Scorer(model))

    def _selection(self, messages: Messages, scorer: Scorer) -> Selection:
        """Makes the job's ``Selection``.

        Zoo's clients send ``{"uri": ..., "data": ...}``. If the format may be Zoo's, the request is taken out of that
        envelope, unless the job reads the envelope as an event.
        """
        selection = Selection.of(messages, self.fields, self.keep, self.optional)
        setup = planner_of(scorer).setup
        format, columns = setup.package.format, setup.table.names if setup.table else []
        may_be_zoos = isinstance(format, str) and (format == "auto" or format.startswith("zoo-"))
        is_event = self.fields is not None or {"uri", "data"} & {*columns, *selection.keep.values()}
        if may_be_zoos and not is_event:
            return dataclasses.replace(selection, messages=self.source.unwrapped(messages))
        return selection

    def _trigger(self) -> dict[str, Any]:
        every = f"{round(self.interval * 1000)} milliseconds"
        return {"availableNow": True} if self.until_caught_up else {"processingTime": every}


def _check_registry(messages: Messages, checkpoint: Checkpoint) -> None:
    """Raises if the schema registry does not answer a new job, since its address is then probably wrong.

    A job that has run before takes the silence for an outage, and only warns.
    """
    try:
        if messages.registry:
            messages.registry.check()
    except Retryable as error:
        if checkpoint.is_new():
            raise ConfigError(str(error)) from None
        log.warning("%s; messages that need it will wait", error)


def _new_session(needs_connector: bool) -> SparkSession:
    if SparkContext._active_spark_context is not None or "SPARK_REMOTE" in os.environ:
        return SparkSession.builder.getOrCreate()
    jvm_is_up = SparkContext._gateway is not None or under_spark_submit()
    return start_session(launch_jvm(with_connector({}) if needs_connector and not jvm_is_up else {}))


def tuned_for_streams(spark: SparkSession, local_checkpoint: bool) -> contextlib.AbstractContextManager[None]:
    """Sets faster defaults for the length of the block. A query that starts in the block keeps them."""
    # By default a task's rows would go to Python in one Arrow batch, and Python and the JVM would take turns.
    wanted = {"spark.sql.execution.arrow.maxRecordsPerBatch": "1024"}
    # On a local disk, Spark's usual checkpoint manager starts several processes for each rename, twice in every
    # batch. The plainer manager's package depends on the release of Spark.
    for package in ("streaming.checkpointing", "streaming"):
        manager = f"org.apache.spark.sql.execution.{package}.FileSystemBasedCheckpointFileManager"
        if local_checkpoint and has_class(spark, manager):
            wanted["spark.sql.streaming.checkpointFileManagerClass"] = manager
    chosen = spark._jsparkSession.sessionState().newHadoopConf()
    return spark_settings(spark, {key: value for key, value in wanted.items() if chosen.get(key) is None})
