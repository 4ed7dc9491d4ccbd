"""Running a job: read, score, write, and sum up."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from ..errors import BadRowsError, ConfigError
from ..scorer import Scorer, planner_of
from ..spark.schema import column_named
from .formats import format_by_name, input_format
from .job import FileJob
from .output import open_output
from .progress import progress
from .rows import scored_rows
from .summary import Summary, count_errors
from .writer import Writer

_PHASES = ("load", "decode", "model")


def score_files(
    spark: SparkSession, job: FileJob, make_scorer: Callable[[], Scorer], also_read: Sequence[str] = ()
) -> Summary:
    """The model is opened only once the paths are found in order. The output may not touch those ``also_read``."""
    with open_output(spark, job.output, job.overwrite) as target:
        target.check(job.input, *also_read)
        source = job.input_format or input_format(spark, job.input)
        format = job.output_format or format_by_name(job.output) or source.replace("files", "parquet")
        planner = planner_of(make_scorer())
        start, observation = time.monotonic(), Observation()
        with progress(spark, "Scoring"), scored_rows(spark, planner, job, source, format) as scored:
            writer = _writer(_observed(scored, job, observation), job, format, target.is_one_file(format))
            writer.write(target.staging)
            totals, seconds = observation.get, time.monotonic() - start
            kinds = count_errors(writer.written_errors(target.staging)) if totals["failed"] else []
        summary = Summary(
            totals["rows"], totals["failed"], seconds, kinds, {p: totals[p] or 0 for p in _PHASES}
        )
        if summary.rows == 0:
            raise ConfigError("the input has no rows")
        if summary.failed == summary.rows:
            raise BadRowsError(
                "\n".join([f"none of the {summary.rows:,} rows could be scored", *summary.error_lines()])
            )
        target.publish(writer.header() if writer.one_file else None)
    return summary


def _observed(scored: DataFrame, job: FileJob, observation: Observation) -> DataFrame:
    """Counted on their way to the files, so that no row is scored twice."""
    timings = job.result_column("timings")
    return scored.observe(
        observation,
        F.count(F.lit(1)).alias("rows"),
        F.count(column_named(job.result_column("error"))).alias("failed"),
        *(F.sum(column_named(timings)[phase]).alias(phase) for phase in _PHASES),
    ).drop(timings)


def _writer(rows: DataFrame, job: FileJob, format: str, one_file: bool) -> Writer:
    reply = job.result_column("reply") if job.reply else None
    delimiter = "\t" if job.output.lower().endswith(".tsv") else ","
    return Writer(rows, format, job.result_column("error"), reply, one_file, delimiter)
