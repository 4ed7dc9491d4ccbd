"""``stream``: serve a model on Kafka, Redis or files until stopped."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import NO_SIGNATURE, ConfigError, describe
from . import stream_zoo
from .failures import explain
from .job import Job, add_options, load_job
from .model_options import MODEL_OPTIONS, build_scorer, model_of, scorer_options
from .session import SPARK_OPTIONS, spark_session, under_spark_submit
from .stream_options import STREAM_OPTIONS, allow_bare_reply, route_of
from .stream_process import Stop, log_to_stderr, stop_requests

if TYPE_CHECKING:
    from pyspark.sql.streaming import StreamingQuery

log = logging.getLogger(__name__)

OPTIONS = (*MODEL_OPTIONS, *STREAM_OPTIONS, *SPARK_OPTIONS)
RESTART_DELAYS = (1, 5, 15, 30, 60)
"""Seconds before each restart of a failed query. A finished batch starts the list anew."""
_TASK_ATTEMPTS = 4


def add_parser(subparsers: Any) -> None:
    summary = "serve a model on a stream: Kafka, Zoo's Redis queue, or files"
    parser = subparsers.add_parser("stream", help=summary, description=summary)
    add_options(parser, OPTIONS)
    allow_bare_reply(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    with log_to_stderr():
        job = read_job(args)
        source, sink = route_of(job)
        from ..streaming.serving import check_route, serve, uses_kafka

        check_route(source, sink, job["until_caught_up"])
        settings = _spark_settings(job, uses_kafka(source, sink))
        with (
            stop_requests() as stop,
            spark_session("zoo-spark-serving stream", settings, verbose=job.verbose) as spark,
        ):
            options = {
                name: job[name]
                for name in ("checkpoint", "max_batch", "interval", "until_caught_up", "metrics")
            }
            supervise(functools.partial(serve, _model(job), source, sink, spark=spark, **options), stop)
        log.info("stopped")
    return 0


def read_job(args: argparse.Namespace) -> Job:
    our_keys = ["version", *(option.name for option in OPTIONS)]
    return load_job(args, OPTIONS, functools.partial(stream_zoo.translate, our_keys=our_keys))


def _model(job: Job) -> Any:
    if not job["follow"]:
        return build_scorer(job)
    from ..streaming import ModelVersions

    if not isinstance(job["model"], str):
        raise ConfigError("with --follow, the model is the folder that holds the versions")
    return ModelVersions(model_of(job), poll_seconds=job["poll_seconds"], **scorer_options(job))


def _spark_settings(job: Job, needs_connector: bool) -> dict[str, str]:
    from ..streaming.connector import with_connector

    settings = {**job["spark"], **({"spark.master": job["master"]} if job["master"] else {})}
    if under_spark_submit():
        return settings
    if "SPARK_CONF_DIR" not in os.environ and "SPARK_HOME" not in os.environ:
        settings.setdefault("spark.master", "local[*]")
    if (master := settings.get("spark.master", "")).startswith("local[") and "," not in master:
        # Local mode tries a task once, so one lost worker would fail the query.
        settings["spark.master"] = f"{master[:-1]},{_TASK_ATTEMPTS}]"
    jars = [str(job.folder_of("kafka_jars") / path) for path in job["kafka_jars"] or ()]
    return with_connector(settings, jars) if needs_connector else settings


def supervise(start: Callable[[], StreamingQuery], stop: Stop) -> None:
    """A fault at the first start is the user's to mend. Later ones may pass, so the query starts again."""
    query: StreamingQuery | None = _first_start(start)
    log.info("serving; SIGTERM or Ctrl-C stops it")
    failures = 0
    while not stop.requested:
        try:
            query = query or start()
            return _wait(query, stop)
        except Exception as error:
            if _will_recur(error):
                raise
            failures = 1 if query and _finished_a_batch(query) else failures + 1
            if failures > len(RESTART_DELAYS):
                raise
            query, delay = None, RESTART_DELAYS[failures - 1]
            log.error(
                "the stream failed and starts again in %d s: %s", delay, explain(error) or describe(error)
            )
            _sleep(delay, stop)
    if query is not None:
        query.stop()


def _first_start(start: Callable[[], StreamingQuery]) -> StreamingQuery:
    try:
        return start()
    except ConfigError as error:
        if NO_SIGNATURE not in str(error):
            raise
        raise ConfigError(
            "the model does not say what it takes, as is so of every TorchScript file. Add a line such as "
            "'inputs: {x: {dtype: float32, shape: [128]}}' or 'example: [0.5, 1.0]' to the job file (Zoo's "
            "config.yaml may have it too), or pass --inputs or --example"
        ) from error


def _wait(query: StreamingQuery, stop: Stop) -> None:
    # Python runs a signal's handler only between calls to the JVM.
    while not stop.requested and query.isActive:
        time.sleep(0.1)
    if query.isActive:
        log.info("stopping after the batch under way")
        query.stop()
    else:
        query.awaitTermination()


def _will_recur(error: Exception) -> bool:
    """Bad rows that the job chose to stop at, a broken model, or a JVM that has gone."""
    ours = any(
        f"zoo_spark_serving.errors.{name}" in str(error)
        for name in ("BadRowsError", "ModelError", "ConfigError")
    )
    return (
        ours
        or isinstance(error, ConnectionError)
        or type(error).__name__ in ("Py4JError", "Py4JNetworkError")
    )


def _finished_a_batch(query: StreamingQuery) -> bool:
    return any(progress["numInputRows"] for progress in query.recentProgress)


def _sleep(seconds: float, stop: Stop) -> None:
    deadline = time.monotonic() + seconds
    while not stop.requested and time.monotonic() < deadline:
        time.sleep(0.1)
