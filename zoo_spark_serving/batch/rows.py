"""A job's input files as a scored DataFrame."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..errors import ConfigError
from ..runtime.planning.planner import Planner
from ..spark.parquet.scoring import score_parquet
from ..spark.sampling import IdleCoresWarning
from ..spark.schema import column_named
from ..spark.transform import transform
from ..tensors import STRING
from .formats import literal
from .job import FileJob
from .selection import patterns_of, select, select_input
from .text.records import TextOptions
from .text.source import text_table
from .text.table import PROBLEM


@contextlib.contextmanager
def scored_rows(
    spark: SparkSession, planner: Planner, job: FileJob, source: str, format: str
) -> Iterator[DataFrame]:
    """The rows of a ``source`` input that will be written as ``format``, with their ``timings``."""
    path = literal(job.input)
    if source == "parquet":
        yield _score_parquet(spark, planner, job, path)
    elif source == "files":
        files = spark.read.format("binaryFile").load(path, recursiveFileLookup=True)
        yield transform(planner, files, "content", **_options(job, _keep(job, files.columns) or ["path"]))
    else:
        with _score_text(spark, planner, job, source, verbatim=format == "csv") as scored:
            yield scored


def _options(job: FileJob, keep: list[str] | None) -> dict[str, Any]:
    return {"output": job.output_column, "keep": keep, "many": job.many, "reply": job.reply, "timings": True}


def _keep(job: FileJob, columns: list[str]) -> list[str] | None:
    keep = None if job.keep is None else list(dict.fromkeys(select(job.keep, columns, "--keep")))
    added = ["error", "model_version", "timings", *(["reply"] if job.reply else [])]
    results = {job.output_column.lower(), *(job.result_column(name).lower() for name in added)}
    if clashes := [name for name in (columns if keep is None else keep) if name.lower() in results]:
        raise ConfigError(
            f"the input has a column {clashes[0]!r}, and so have the results; "
            "name them otherwise with --output-column, or leave it out with --keep"
        )
    return keep


def _score_parquet(spark: SparkSession, planner: Planner, job: FileJob, path: str) -> DataFrame:
    columns = spark.read.parquet(path).columns
    input = select_input(job.column or [], columns)
    return score_parquet(planner, spark, path, input, **_options(job, _keep(job, columns)))


@contextlib.contextmanager
def _score_text(
    spark: SparkSession, planner: Planner, job: FileJob, source: str, verbatim: bool
) -> Iterator[DataFrame]:
    wanted = job.column or []
    options = TextOptions(source, patterns_of(wanted), job.encoding, job.delimiter, job.decimal)
    strict = planner.setup.settings.on_error == "fail"
    how = {"takes_text": _takes_text(planner), "verbatim": verbatim, "strict": strict}
    with text_table(spark, literal(job.input), wanted, options, **how) as (rows, table):
        keep = _keep(job, rows.drop(PROBLEM).columns)
        keep = None if keep is None else [*keep, PROBLEM]
        with warnings.catch_warnings():
            # The rows have been spread over as many cores as they are worth.
            warnings.simplefilter("ignore", IdleCoresWarning)
            scored = transform(planner, rows, table.input, **_options(job, keep))
        # The scorer saw only a null where the file was unreadable.
        problem = F.struct(F.lit("decode").alias("stage"), F.col(PROBLEM).alias("message"))
        name = job.result_column("error")
        error = F.when(F.col(PROBLEM).isNotNull(), problem).otherwise(column_named(name))
        yield scored.withColumn(name, error).drop(PROBLEM)


def _takes_text(planner: Planner) -> bool:
    """To a text model, a CSV column of numbers is still text."""
    specs = planner.describe().inputs or {}
    return planner.setup.package.format == "text" or any(spec.dtype == STRING for spec in specs.values())
