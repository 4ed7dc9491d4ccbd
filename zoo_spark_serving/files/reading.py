"""A job's files or table as the rows to score."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

from pyspark.sql import DataFrame, SparkSession

from ..batch.paths import format_by_name
from ..batch.source import InputRows
from ..core.columns.table import MISSING_IN_CSV, table_in
from ..core.tensors import STRING
from ..planning.planner import Planner
from ..spark.table_folders import read_delta
from .condition import filtered, require_rows
from .folder_columns import Types
from .folder_inputs import input_among_folders
from .job import InputJob
from .listing import Listing, list_files
from .selection import Input, number_column, patterns_of, select, select_input, with_vectors
from .text.binding import model_input
from .text.layout import Needs
from .text.records import TextOptions
from .text.source import text_rows
from .text.table import PROBLEM
from .typed import file_rows, parquet_rows, table_rows

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_input(
    spark: SparkSession,
    planner: Planner,
    job: InputJob,
    format: str,
    verbatim: bool,
    stored: Types | None = None,
) -> Iterator[InputRows]:
    """``format`` is a file format, or "table". ``verbatim`` keeps every cell of a text file as text.

    ``stored`` is for a job with a key. It has the types of the output's columns, or none before the first run.
    """
    _note_idle_flags(job, format)
    path = job.input or ""
    if format == "table":
        yield _typed(table_rows(spark, job.input_table or ""), planner, job)
    elif format == "delta":
        yield _typed(read_delta(spark, path), planner, job)
    elif format == "parquet":
        yield _parquet(list_files(spark, path), planner, job, stored)
    elif format == "files":
        yield _files(list_files(spark, path), job)
    else:
        with _text(list_files(spark, path), planner, job, format, verbatim) as source:
            yield source


def _note_idle_flags(job: InputJob, format: str) -> None:
    is_text = format in ("csv", "jsonl")
    idle = {
        "--encoding": job.encoding != InputJob.encoding and not is_text,
        "--delimiter": job.delimiter and format != "csv",
        "--missing": job.missing is not None and format != "csv",
        "--decimal": job.decimal and not is_text,
        "--input-format": job.input_format not in (None, format),
    }
    for flag in filter(idle.get, idle):
        log.warning("%s has no effect on %s input", flag, format)


def _keep(job: InputJob, columns: list[str]) -> list[str] | None:
    return None if job.keep is None else list(dict.fromkeys(select(job.keep, columns, "--keep")))


def _typed(rows: DataFrame, planner: Planner, job: InputJob) -> InputRows:
    input, keep = _named_input(rows, planner, job), _keep(job, rows.columns)
    input = input and with_vectors(input, functools.partial(number_column, rows))
    rows = filtered(rows, job.where) if job.where else rows
    require_rows(rows, job.where, ())
    return InputRows(rows, input, keep)


def _named_input(rows: DataFrame, planner: Planner, job: InputJob) -> Input | None:
    """None where the model names its own columns."""
    is_named = job.column or not _own_columns(planner)[0]
    return select_input(job.column or [], rows.columns) if is_named else None


def _parquet(listing: Listing, planner: Planner, job: InputJob, stored: Types | None) -> InputRows:
    rows, folders, listing = parquet_rows(listing, stored)
    rows = filtered(rows, job.where, folders.for_condition(job.where)) if job.where else rows
    rows = folders.with_kept_types(rows)
    input, keep = (
        input_among_folders(rows, _named_input(rows, planner, job), folders, planner),
        _keep(job, rows.columns),
    )
    require_rows(rows, job.where, listing.left_out)
    return InputRows(rows, input, keep, left_out=listing.left_out)


def _files(listing: Listing, job: InputJob) -> InputRows:
    rows = file_rows(listing, job.where)
    if job.where:
        require_rows(rows, job.where, listing.left_out)
    count = None if job.where else len(listing.files)
    return InputRows(
        rows, "content", _keep(job, rows.columns) or ["path"], left_out=listing.left_out, count=count
    )


@contextlib.contextmanager
def _text(
    listing: Listing, planner: Planner, job: InputJob, format: str, verbatim: bool
) -> Iterator[InputRows]:
    wanted = job.column or []
    are_requests = format == "jsonl" and (job.many or job.reply or planner.setup.package.format != "auto")
    required, optional = (patterns_of(wanted), ()) if wanted or are_requests else _own_columns(planner)
    missing = MISSING_IN_CSV if job.missing is None else frozenset(job.missing)
    options = TextOptions(
        format,
        required,
        job.encoding,
        job.delimiter,
        job.decimal,
        optional,
        job.where or None,
        missing if planner.setup.table and format == "csv" else frozenset(),
    )
    how = {"verbatim": verbatim, "strict": planner.setup.settings.on_error == "fail"}
    with text_rows(_of_format(listing, job, format), wanted, options, _needs(planner), **how) as text:
        keep = _keep(job, text.columns)
        rows, input = model_input(text.rows, text.table, planner)
        keep = text.columns if keep is None else keep
        yield InputRows(rows, input, keep, PROBLEM, left_out=text.left_out, count=text.count)


def _of_format(listing: Listing, job: InputJob, format: str) -> Listing:
    """A subfolder may hold anything, so its files are read only if their names fit."""
    fitting = (format, None) if job.input_format else (format,)
    others = [file for file in listing.files if file.is_nested and format_by_name(file.name) not in fitting]
    return listing.without(others, f"in a subfolder, and not {format} by name")


def _own_columns(planner: Planner) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The required and the optional ones, of a model that names them."""
    table = table_in(planner.describe().inputs) or planner.setup.table
    columns = table.columns if table and not table.by_position else ()
    required = tuple(each.name for each in columns if not each.optional)
    return required, tuple(each.name for each in columns if each.optional)


def _needs(planner: Planner) -> Needs:
    specs = planner.describe().inputs or {}
    text = planner.setup.package.format == "text" or any(spec.dtype == STRING for spec in specs.values())
    info = planner.setup.info
    known = (column for table in (info.table, info.later_columns) if table for column in table.columns)
    return Needs(text, table_in(specs) or planner.setup.table, {each.name: each.texts for each in known})
