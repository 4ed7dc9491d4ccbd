"""A job's files or table as the rows to score."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ...columns.table import table_in
from ...runtime.planning.job import Setup
from ...runtime.planning.planner import Planner
from ...spark.parquet.table_folders import read_delta, read_parquet
from ...spark.schema import column_named
from ...tensors import STRING
from ..paths import literal
from ..source import Source
from .job import InputJob
from .selection import Input, columns_of, patterns_of, select, select_input
from .text.records import TextOptions
from .text.source import text_table
from .text.table import PROBLEM, Needs, TextTable

_WHOLE_ROW = "_zs_input"


@contextlib.contextmanager
def open_input(
    spark: SparkSession, planner: Planner, job: InputJob, format: str, verbatim: bool
) -> Iterator[Source]:
    """``format`` is a file format, or "table". ``verbatim`` keeps a CSV file's cells as text."""
    path = literal(job.input or "")
    if format == "table":
        yield _typed(spark.table(job.input_table), planner, job)
    elif format == "delta":
        yield _typed(read_delta(spark, job.input or ""), planner, job)
    elif format == "parquet":
        yield _typed(read_parquet(spark, path), planner, job, path)
    elif format == "files":
        files = spark.read.format("binaryFile").load(path, recursiveFileLookup=True)
        yield Source(files, "content", _keep(job, files.columns) or ["path"])
    else:
        with _text(spark, planner, job, format, verbatim) as source:
            yield source


def _keep(job: InputJob, columns: list[str]) -> list[str] | None:
    return None if job.keep is None else list(dict.fromkeys(select(job.keep, columns, "--keep")))


def _typed(rows: DataFrame, planner: Planner, job: InputJob, parquet: str | None = None) -> Source:
    is_named = job.column or not _own_columns(planner)[0]
    input = select_input(job.column or [], rows.columns) if is_named else None
    return Source(rows, input, _keep(job, rows.columns), parquet=parquet)


@contextlib.contextmanager
def _text(
    spark: SparkSession, planner: Planner, job: InputJob, format: str, verbatim: bool
) -> Iterator[Source]:
    wanted = job.column or []
    are_requests = format == "jsonl" and (job.many or job.reply or planner.setup.package.format != "auto")
    required, optional = (patterns_of(wanted), ()) if wanted or are_requests else _own_columns(planner)
    options = TextOptions(format, required, job.encoding, job.delimiter, job.decimal, optional)
    how = {"verbatim": verbatim, "strict": planner.setup.settings.on_error == "fail"}
    with text_table(spark, literal(job.input or ""), wanted, options, _needs(planner), **how) as (
        rows,
        table,
    ):
        columns = rows.drop(PROBLEM).columns
        keep = _keep(job, columns)
        rows, input = _null_where_unreadable(rows, table, planner.setup)
        yield Source(rows, input, columns if keep is None else keep, PROBLEM)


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
