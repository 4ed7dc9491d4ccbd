"""A job's input files as a scored DataFrame."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..columns.table import table_in
from ..errors import ConfigError
from ..runtime.planning.job import Setup
from ..runtime.planning.planner import Planner
from ..spark.parquet.scoring import score_parquet
from ..spark.sampling import IdleCoresWarning
from ..spark.schema import column_named
from ..spark.transform import transform
from ..tensors import STRING
from .formats import literal
from .job import FileJob
from .selection import Input, columns_of, patterns_of, select, select_input
from .text.records import TextOptions
from .text.source import text_table
from .text.table import PROBLEM, Needs, TextTable

_WHOLE_ROW = "_zs_input"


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
    input = select_input(job.column or [], columns) if job.column or not _own_columns(planner)[0] else None
    return score_parquet(planner, spark, path, input, **_options(job, _keep(job, columns)))


@contextlib.contextmanager
def _score_text(
    spark: SparkSession, planner: Planner, job: FileJob, source: str, verbatim: bool
) -> Iterator[DataFrame]:
    wanted = job.column or []
    are_requests = source == "jsonl" and (job.many or job.reply or planner.setup.package.format != "auto")
    required, optional = (patterns_of(wanted), ()) if wanted or are_requests else _own_columns(planner)
    options = TextOptions(source, required, job.encoding, job.delimiter, job.decimal, optional)
    how = {"verbatim": verbatim, "strict": planner.setup.settings.on_error == "fail"}
    with text_table(spark, literal(job.input), wanted, options, _needs(planner), **how) as (rows, table):
        keep = _keep(job, rows.drop(PROBLEM).columns)
        keep = None if keep is None else [*keep, PROBLEM]
        rows, input = _null_where_unreadable(rows, table, planner.setup)
        with warnings.catch_warnings():
            # The rows have been spread over as many cores as they are worth.
            warnings.simplefilter("ignore", IdleCoresWarning)
            scored = transform(planner, rows, input, **_options(job, keep))
        # The scorer saw only a null where the file was unreadable.
        problem = F.struct(F.lit("decode").alias("stage"), F.col(PROBLEM).alias("message"))
        name = job.result_column("error")
        error = F.when(F.col(PROBLEM).isNotNull(), problem).otherwise(column_named(name))
        yield scored.withColumn(name, error).drop(PROBLEM, _WHOLE_ROW)


def _own_columns(planner: Planner) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The required and the optional ones, of a model that names them."""
    table = table_in(planner.describe().inputs) or planner.setup.table
    columns = table.columns if table and not table.by_position else ()
    required = tuple(each.name for each in columns if not each.optional)
    return required, tuple(each.name for each in columns if each.optional)


def _null_where_unreadable(rows: DataFrame, table: TextTable, setup: Setup) -> tuple[DataFrame, Input]:
    """A model that takes missing values would answer for a row whose unreadable cells are null."""
    input = table.input
    cells = [column_named(name) for name in columns_of(input)]
    if setup.table and (not isinstance(input, str) or setup.table.find([input])):
        names = list(input) if isinstance(input, dict) else columns_of(input)
        if isinstance(input, list) and not setup.table.is_open and not setup.table.find(names):
            names = setup.table.names
        whole = F.struct(*(cell.alias(name) for cell, name in zip(cells, names, strict=True)))
    elif setup.info.takes_missing and not isinstance(input, dict) and table.numeric:
        whole = F.array(*cells)
    else:
        return rows, input
    return rows.withColumn(_WHOLE_ROW, F.when(F.col(PROBLEM).isNull(), whole)), _WHOLE_ROW


def _needs(planner: Planner) -> Needs:
    specs = planner.describe().inputs or {}
    text = planner.setup.package.format == "text" or any(spec.dtype == STRING for spec in specs.values())
    return Needs(text, table_in(specs) or planner.setup.table)
