"""``stream``: serve a model on Kafka, Redis or files until stopped."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import logging
from typing import Any

from ...core.errors import ConfigError, NoSignatureError
from ...spark.session import under_spark_submit
from ..model_options import build_scorer, scorer_options, with_model_options
from ..options import add_options, load_job
from ..process import log_to_stderr, stop_requests
from ..session import LASTING_CATALOG, spark_session
from . import zoo_config
from .options import StreamOptions, route_of

HELP = "serve a model on a stream: Kafka, Zoo's Redis queue, or files"

log = logging.getLogger(__name__)

_PASSED_TO_SERVE = (
    "checkpoint",
    "fields",
    "optional",
    "keep",
    "max_batch",
    "interval",
    "until_caught_up",
    "metrics",
    "stall_seconds",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, StreamOptions)


def run(args: argparse.Namespace) -> int:
    with log_to_stderr():
        try:
            _serve(read_job(args), args.verbose)
        except NoSignatureError as error:
            raise ConfigError(
                "the model does not say what it takes, as is so of every TorchScript file. Add a line such as "
                "'inputs: {x: {dtype: float32, shape: [128]}}' or 'example: [0.5, 1.0]' to the job file (Zoo's "
                "config.yaml may have it too), or pass --inputs or --example"
            ) from error
        log.info("stopped")
    return 0


def read_job(args: argparse.Namespace) -> StreamOptions:
    our_keys = ["version", *(field.name for field in dataclasses.fields(StreamOptions))]
    return load_job(args, StreamOptions, functools.partial(zoo_config.translate, our_keys=our_keys))


def _serve(options: StreamOptions, verbose: bool) -> None:
    from ...streaming.job import StreamJob
    from ...streaming.supervision import supervise

    prepare = None if options.prepare is None else functools.partial(_selected, options.prepare)
    given = {name: getattr(options, name) for name in _PASSED_TO_SERVE}
    job = StreamJob(*route_of(options), prepare=prepare, **given)
    catalog = LASTING_CATALOG if options.output_table or options.prepare else {}
    with contextlib.closing(job.monitor()) as monitor:
        settings = _spark_settings(options, job.needs_kafka_connector)
        with (
            stop_requests() as stop,
            spark_session("zoo-spark-serving stream", settings, catalog, verbose=verbose) as spark,
        ):
            supervise(functools.partial(job.start, _model(options), spark, monitor), lambda: stop.requested)


def _selected(query: str, messages: Any) -> Any:
    messages.createOrReplaceTempView("messages")
    return messages.sparkSession.sql(query)


def _model(job: StreamOptions) -> Any:
    if not job.follow:
        return build_scorer(job)
    from ...streaming import ModelVersions

    if not isinstance(job.model, str):
        raise ConfigError("with --follow, the model is the folder that holds the versions")
    return ModelVersions(
        with_model_options(job.model, job), poll_seconds=job.poll_seconds, **scorer_options(job)
    )


def _spark_settings(job: StreamOptions, needs_connector: bool) -> dict[str, str]:
    from ...streaming.kafka.connector import with_connector

    settings = job.spark_settings()
    is_ours_to_add = needs_connector and not under_spark_submit()
    return with_connector(settings, job.kafka_jars or ()) if is_ours_to_add else settings
