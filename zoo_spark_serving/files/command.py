"""The ``score`` command's job: ``run``, on rows that are read from files or a table."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from pyspark.sql import SparkSession

from ..batch.gate import own_errors
from ..batch.outputs.choice import open_output
from ..batch.outputs.target import Target
from ..batch.progress import progress
from ..batch.report import Report
from ..batch.results import ResultColumns
from ..batch.run import night_without_rows, run
from ..core.errors import ConfigError
from ..planning.planner import Planner
from ..spark.session import is_connect
from ..storage.hadoop import HadoopLocation
from ..storage.remote import without_secrets
from .formats import input_format
from .job import InputJob, NoRowsError
from .listing import matches_of
from .reading import open_input


def score_input(
    spark: SparkSession,
    job: InputJob,
    target: Target,
    results: ResultColumns,
    model: object,
    make_planner: Callable[[], Planner],
) -> Report:
    """The ``model`` is opened only once the paths are found in order."""
    read = [] if is_connect(spark) else _paths_read(spark, job, model)
    try:
        format = job.input_format or input_format(spark, job.input) if job.input else "table"
        if format in ("delta", "jsonl", "csv") and (format == "delta" or not target.key):
            target = dataclasses.replace(target, default_format=format)
        with own_errors(), open_output(spark, target, read) as output:
            # With a key, a CSV column's type must not depend on the cells of one night.
            planner, verbatim = (
                make_planner(),
                output.format == "csv" or (format == "csv" and bool(target.key)),
            )
            stored = output.stored_types() if target.key and format == "parquet" else None
            with (
                progress(spark) as announce,
                open_input(spark, planner, job, format, verbatim, stored) as source,
            ):
                return run(planner, source, results, output, announce)
    except NoRowsError as error:
        if not target.key:
            raise
        return night_without_rows(target, error.left_out)


def _paths_read(spark: SparkSession, job: InputJob, model: object) -> list[str]:
    matches = matches_of(HadoopLocation(spark, job.input).resolved())[0] if job.input else []
    paths = [HadoopLocation(spark, match) for match in matches]
    if job.input and not paths:
        raise ConfigError(f"the input {without_secrets(job.input)} does not exist")
    if isinstance(model, str) and os.path.exists(model):
        paths.append(HadoopLocation(spark, f"file:{os.path.abspath(model)}"))
    return [str(path.resolved()) for path in paths]
