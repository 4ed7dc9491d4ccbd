"""The body of the ``score`` command. It opens the output and the input, and hands the rows to ``batch/run.py``.

Tables and folders of whole files are read here. ``parquet.py`` reads Parquet, and ``text/`` reads CSV and JSON.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..batch.drift import DriftOptions
from ..batch.outputs import open_output
from ..batch.outputs.base import Target
from ..batch.progress import progress
from ..batch.rows import InputRows
from ..batch.run import report_without_rows, run
from ..core.columns.table import TableSpec
from ..core.errors import ConfigError, without_secrets
from ..planning.planner import Planner
from ..reports.run import LeftOut, Report
from ..spark.failures import unwrapping_spark_errors
from ..spark.schema import column_named
from ..spark.session import is_connect
from ..spark.table_folders import needing_delta, read_delta
from ..storage.hadoop import HadoopLocation
from . import InputJob, NoRowsError
from .condition import filtered, require_rows, typed_folders
from .listing import FILE_URI, Listing, input_format, list_files, matches_of
from .parquet import FolderColumns, Types, parquet_rows
from .selection import ModelNeeds, matching, names_files_for_a_prompt, only_column, select_input, select_kept
from .text import text_rows
from .text.records import PLACE_AND_TEXT

log = logging.getLogger(__name__)

TEXT_FORMATS = ("csv", "jsonl")


def score_input(
    spark: SparkSession,
    job: InputJob,
    target: Target,
    drift: DriftOptions,
    model: object,
    make_planner: Callable[[], Planner],
) -> Report:
    """Scores the job's input, writes the results to ``target``, and returns the report.

    ``make_planner`` opens the ``model``. That may take long, so it is called only after the paths are checked.
    """
    read = [] if is_connect(spark) else paths_read(spark, job, model)
    try:
        format = (job.input_format or input_format(spark, job.input)) if job.input else "table"
        if format == "delta" or (format in TEXT_FORMATS and not target.key):
            target = replace(target, default_format=format)
        target = replace(target, results=replace(target.results, varying_text=PLACE_AND_TEXT))
        with unwrapping_spark_errors(), open_output(spark, target, read) as output:
            planner = make_planner()
            # With a key, a CSV column's type must not depend on the cells that one run happens to see.
            verbatim = output.format == "csv" or (format == "csv" and bool(target.key))
            stored = output.stored_types() if target.key and format == "parquet" else None
            with (
                progress(spark) as announce,
                open_input(spark, planner, job, format, verbatim, stored) as source,
            ):
                return run(planner, source, output, drift, announce)
    except NoRowsError as error:
        if not target.key:
            raise
        return report_without_rows(target, error.left_out)


def paths_read(spark: SparkSession, job: InputJob, model: object) -> list[str]:
    """The paths of the input and of a local model, which the output must not overlap."""
    matches = matches_of(HadoopLocation(spark, job.input).resolved())[0] if job.input else []
    paths = [HadoopLocation(spark, match) for match in matches]
    if job.input and not paths:
        raise ConfigError(f"the input {without_secrets(job.input)} does not exist")
    if isinstance(model, str) and os.path.exists(model):
        paths.append(HadoopLocation(spark, f"file:{os.path.abspath(model)}"))
    return [str(path.resolved()) for path in paths]


@contextlib.contextmanager
def open_input(
    spark: SparkSession,
    planner: Planner,
    job: InputJob,
    format: str,
    verbatim: bool,
    stored: Types | None = None,
    with_places: bool = False,
) -> Iterator[InputRows]:
    """Opens the input as the rows of a batch job.

    ``format`` is a file format, or "table". ``verbatim`` keeps every cell of a text file as text.
    ``stored`` is given in a job with a key. It has the types of the output's columns, and is empty in the first run.
    ``with_places`` leaves the columns ``ROW_PLACE`` in the rows of text files.
    """
    _note_idle_flags(job, format)
    path, names = job.input or "", list(planner.describe().inputs or ())
    if not job.column and len(names) > 1 and format not in ("jsonl", "files"):  # A JSON record is a request.
        job = replace(job, column={name: name for name in names})
    if format in ("table", "delta"):
        rows = _table_rows(spark, job.input_table or "") if format == "table" else read_delta(spark, path)
        yield _typed_rows(rows, planner, job, FolderColumns(), ())
    elif format == "parquet":
        rows, folders, listing = parquet_rows(list_files(spark, path), stored)
        yield _typed_rows(rows, planner, job, folders, listing.left_out)
    elif format == "files":
        if names_files_for_a_prompt(planner.setup):
            raise ConfigError(
                "--allowed-root is for rows that name files; leave it out, since these are the files"
            )
        yield _whole_files(list_files(spark, path), planner.setup.table, job)
    else:
        with text_rows(list_files(spark, path), planner, job, format, verbatim, with_places) as source:
            yield source


def _note_idle_flags(job: InputJob, format: str) -> None:
    idle = {
        "--encoding": job.encoding != InputJob.encoding and format not in TEXT_FORMATS,
        "--delimiter": job.delimiter and format != "csv",
        "--missing": job.missing is not None and format != "csv",
        "--decimal": job.decimal and format not in TEXT_FORMATS,
        "--input-format": job.input_format not in (None, format),
    }
    for flag in filter(idle.get, idle):
        log.warning("%s has no effect on %s input", flag, format)


def _table_rows(spark: SparkSession, name: str) -> DataFrame:
    try:
        with needing_delta(name):
            rows = spark.table(name)
            _ = rows.columns  # Spark Connect looks for the table only now.
    except (AnalysisException, ParseException) as error:
        why = str(error).strip().splitlines()[0]
        why = "the catalog has no such table or view" if "_NOT_FOUND]" in why else why
        raise ConfigError(f"--input-table {name!r} cannot be read: {why}") from None
    return rows


def _typed_rows(
    rows: DataFrame, planner: Planner, job: InputJob, folders: FolderColumns, left_out: tuple[LeftOut, ...]
) -> InputRows:
    """Applies ``--where``, ``--column`` and ``--keep`` to a table or to Parquet files."""
    rows = filtered(rows, job.where, folders.for_condition(job.where)) if job.where else rows
    rows = folders.with_kept_types(rows)
    model_chooses = not job.column and ModelNeeds.of(planner).own_columns()
    named = None if model_chooses else select_input(job.column or [], rows.columns)
    input, keep = folders.model_input(rows, named, planner), select_kept(job.keep, rows.columns)
    if names_files_for_a_prompt(planner.setup):
        input = only_column(named or select_input(list(model_chooses or ()), rows.columns))
    require_rows(rows, job.where, left_out)
    return InputRows(rows, input, keep, left_out=left_out)


def _whole_files(listing: Listing, table: TableSpec | None, job: InputJob) -> InputRows:
    """A row for each file, with its bytes as the input and a column for each kind of ``name=value`` folder.

    A prompt may name any of those columns. If it has one name, and no column has that, it gets the bytes.
    """
    rows = listing.load("binaryFile")
    if folders := listing.folder_values(rows.columns):
        known = F.from_json(F.lit(json.dumps(listing.values_by_folder())), "map<string,map<string,string>>")
        values = known[F.regexp_replace(FILE_URI, "/[^/]*$", "")]
        rows = rows.select(*map(column_named, rows.columns), *(values[name].alias(name) for name in folders))
    if job.where:
        rows = filtered(rows, job.where, typed_folders(job.where, folders))
        require_rows(rows, job.where, listing.left_out)
    keep, count = select_kept(job.keep, rows.columns) or ["path"], None if job.where else len(listing.files)
    own = table.names if table and table.is_for_a_prompt else []
    names_its_own = len(own) > 1 or any(matching(name, rows.columns) for name in own)
    return InputRows(rows, None if names_its_own else "content", keep, left_out=listing.left_out, count=count)
