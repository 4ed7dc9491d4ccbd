"""Reads CSV and JSON files as a DataFrame. Spark fetches their bytes, on any filesystem, and Python parses them.

Spark's own parsers lose rows in silence: all that follows a stray quote, or a second JSON value on a line. The files
are read twice. ``survey.py`` finds their columns and types, and ``table.py`` then makes the rows.

Python's ``csv`` and ``json`` modules do the parsing, because the readers that take a whole file lose rows. pyarrow
and Spark swallow the rows after a stray quote, and DuckDB fails the file. pyarrow and DuckDB stop at one bad JSON
record, and Spark replaces bad bytes in silence. None of them asks about a decimal mark.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from ...batch.outputs.writer import format_by_name
from ...batch.rows import InputRows
from ...core.columns.table import MISSING_IN_CSV, table_in
from ...core.errors import BadRowsError, ConfigError
from ...core.names import same_names
from ...core.tensors import STRING
from ...reports.run import LeftOut
from ...spark.schema import column_named, quoted
from ...spark.session import is_connect, spark_settings
from ...spark.transform import IdleCoresWarning
from .. import EXAMPLES, InputJob, NoRowsError
from ..condition import filtered, require_rows, typed_folders
from ..listing import FILE_URI, Listing, files_left_out, name_of
from ..selection import (
    ModelNeeds,
    Wanted,
    columns_of,
    for_transform,
    matching,
    names_files_for_a_prompt,
    only_column,
    select_kept,
    vector_columns,
)
from .records import TextOptions, text_lines
from .survey import Survey, survey_file
from .table import PROBLEM, UNDECIDED, TextTable, lay_out
from .values import MIXED, TEXT

if TYPE_CHECKING:
    from ...planning.job import Setup
    from ...planning.planner import Planner

log = logging.getLogger(__name__)

SPLIT_JSON_LINES_OVER = 64 * 2**20
"""If a JSON Lines file has more bytes than this, Spark may give its parts to several tasks."""
_PARSED = "_zs_input"
"""The column that holds a row's input cells as the model gets them."""
ROW_PLACE = ("_zs_file", "_zs_start", "_zs_row")
"""The columns that keep the rows in order: the file, the first byte of its split, and the row's number in the split."""
_AFTER_BYTE = " after byte "


class FileSplit(NamedTuple):
    """A file, or the part of a large JSON Lines file that one task reads."""

    uri: str
    start: int

    @property
    def name(self) -> str:
        return f"{name_of(self.uri)}{_AFTER_BYTE}{self.start}" if self.start else name_of(self.uri)


@contextlib.contextmanager
def text_rows(
    listing: Listing, planner: Planner, job: InputJob, format: str, verbatim: bool, with_places: bool = False
) -> Iterator[InputRows]:
    """Opens CSV or JSON files as the rows of a batch job.

    The rows must be used within the ``with`` block, which holds the Spark settings for reading them.
    """
    listing, wanted, needs = _fitting(listing, job, format), job.column or [], ModelNeeds.of(planner)
    options = _options(job, format, planner.setup, needs)
    with spark_settings(listing.spark, _reading_settings(listing, options)), warnings.catch_warnings():
        # ``_spread`` uses as many cores as the rows are worth.
        warnings.simplefilter("ignore", IdleCoresWarning)
        lines = _lines(listing)
        surveys, options = _first_pass(lines, wanted, options, needs)
        left_out, count = listing.left_out + _left_out(listing, surveys), sum(each.rows for each in surveys)
        if not count:
            raise NoRowsError(left_out=left_out)
        table = lay_out(surveys, wanted, options, needs, verbatim)
        _note_an_idle_decimal(table, surveys)
        extra = {*table.parsed.values(), *table.compared.values()}
        columns = [name for name in table.readings if name not in extra]
        folders = listing.folder_values(columns)
        rows = _second_pass(lines, table, listing, list(folders))
        if options.condition:
            rows = _where(rows, table, options.condition, folders)
            require_rows(rows, options.condition, left_out)
        if planner.setup.settings.on_error == "fail":
            rows = rows.mapInArrow(_fail_on_a_problem, rows.schema)
        keep = select_kept(job.keep, columns := [*columns, *folders])
        rows = _spread(rows, lines, count)
        rows, input = _model_input(
            rows if with_places else rows.drop(*ROW_PLACE), table, planner.setup, needs
        )
        known = None if options.condition else count
        yield InputRows(
            rows, input, columns if keep is None else keep, PROBLEM, left_out, known, f"{_PARSED}."
        )


@contextlib.contextmanager
def number_column(listing: Listing, job: InputJob) -> Iterator[DataFrame]:
    """The one CSV column that ``job`` names, with ``ROW_PLACE``. It is parsed as a model's input would be.

    So it stays text unless most of its cells are numbers. If they are, any other cell becomes null.
    """
    listing, wanted, needs = (
        _fitting(listing, job, "csv"),
        columns_of(job.column or []),
        ModelNeeds(text=False),
    )
    options = TextOptions("csv", tuple(wanted), job.encoding, job.delimiter, job.decimal)
    with spark_settings(listing.spark, _reading_settings(listing, options)):
        surveys, options = _first_pass(lines := _lines(listing), wanted, options, needs)
        table = lay_out(surveys, wanted, options, needs, verbatim=True)
        (parsed,) = table.inputs
        yield _second_pass(lines, table, listing, []).select(
            *ROW_PLACE, column_named(parsed).alias(wanted[0])
        )


def _fitting(listing: Listing, job: InputJob, format: str) -> Listing:
    """A subfolder may hold anything, so its files are read only if their names fit the format."""
    fitting = (format, None) if job.input_format else (format,)
    others = [file for file in listing.files if file.is_nested and format_by_name(file.name) not in fitting]
    return listing.without(others, f"in a subfolder, and not {format} by name")


def _lines(listing: Listing) -> DataFrame:
    lines = listing.load("text", lineSep="\n")
    return lines.select(FILE_URI, "_metadata.file_block_start", F.col("value").cast("binary"))


def _options(job: InputJob, format: str, setup: Setup, needs: ModelNeeds) -> TextOptions:
    are_requests = format == "jsonl" and (job.many or job.reply or setup.package.format != "auto")
    options = TextOptions(format, (), job.encoding, job.delimiter, job.decimal, condition=job.where or None)
    if job.column:
        options = options._replace(columns=tuple(columns_of(job.column)))
    elif not are_requests:
        options = options._replace(columns=needs.own_columns(), optional=needs.own_columns(optional=True))
    if format == "csv" and not options.columns:
        raise ConfigError(
            "give --column, the model's input: a column, or number columns such as a,b or 'pixel_*'"
        )
    if needs.text and setup.package.traits.costly and not (options.columns or are_requests):
        raise ConfigError(
            "give --column, the key that holds the text; or --format text to send each whole record"
        )
    if needs.is_for_a_prompt and options.columns:
        if job.missing is not None:
            log.warning("--missing has no effect on a prompt, which gets each cell as it is written")
        return options._replace(for_a_prompt=True)
    if format == "csv" and setup.table:
        options = options._replace(missing=MISSING_IN_CSV if job.missing is None else frozenset(job.missing))
    return options


def _reading_settings(listing: Listing, options: TextOptions) -> dict[str, str]:
    """Returns the Spark settings under which one task reads a whole file.

    Only a file's start tells how to read the rest. Large JSON Lines files are the exception, and may be split.
    """
    settings, files = {"spark.sql.caseSensitive": "true"}, listing.files
    largest = max((file.size for file in files), default=0)
    line_by_line = options.encoding == "utf-8" and all(f.uri.endswith((".jsonl", ".ndjson")) for f in files)
    if not (options.format == "jsonl" and line_by_line and largest > SPLIT_JSON_LINES_OVER):
        settings["spark.sql.files.minPartitionNum"] = "1"
        settings["spark.sql.files.maxPartitionBytes"] = str(max(largest, 2**25))
    return settings


def _splits(batches: Iterator[pa.RecordBatch], encoding: str) -> Iterator[tuple[FileSplit, Iterator[str]]]:
    """Groups the lines that a task is given by the file that they come from, and decodes them."""

    def rows() -> Iterator[tuple[Any, ...]]:
        for batch in batches:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    for place, group in itertools.groupby(rows(), lambda row: row[:2]):
        yield FileSplit(*place), text_lines((row[2] for row in group), encoding)


def _first_pass(
    lines: DataFrame, wanted: Wanted, options: TextOptions, needs: ModelNeeds
) -> tuple[list[Survey], TextOptions]:
    """Surveys the files, and returns the surveys with the options for the second pass.

    If no JSON record has any of the model's columns, the records are whole requests. The returned options then name no
    columns.
    """

    def surveyed(options: TextOptions, numeric: bool) -> list[Survey]:
        found = lines.mapInArrow(functools.partial(_survey, options, numeric), "survey binary").collect()
        return sorted((pickle.loads(row.survey) for row in found), key=lambda survey: survey.name)

    if isinstance(wanted, list):
        may_be_a_vector = len(wanted) > 1 or any(mark in "".join(wanted) for mark in "*?[")
    else:
        may_be_a_vector = bool(vector_columns(wanted))
    if options.for_a_prompt:
        return surveyed(options, numeric=may_be_a_vector), options
    surveys = surveyed(options, numeric=options.format == "csv" or needs.table is not None or may_be_a_vector)
    has_columns = (matching(name, list(survey.kinds)) for survey in surveys for name in options.columns)
    if not wanted and options.format == "jsonl" and options.columns and not any(has_columns):
        options = options._replace(columns=(), optional=())
        surveys = surveyed(options, numeric=False)
    return surveys, options


def _survey(
    options: TextOptions, numeric: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for split, lines in _splits(batches, options.encoding):
        survey = survey_file(split.name, lines, options, numeric)
        yield pa.RecordBatch.from_pydict({"survey": [pickle.dumps(survey)]})


def _left_out(listing: Listing, surveys: Sequence[Survey]) -> tuple[LeftOut, ...]:
    filled = {survey.name.partition(_AFTER_BYTE)[0] for survey in surveys if survey.rows}
    found = files_left_out("without a record", {file.name for file in listing.files} - filled)
    for reason in dict.fromkeys(reason for survey in surveys for reason in survey.skipped):
        places = [place for survey in surveys for place in survey.places.get(reason, ())]
        count = sum(survey.skipped[reason] for survey in surveys)
        found += (LeftOut(reason, "rows", count, tuple(places[:EXAMPLES])),)
    return found


def _note_an_idle_decimal(table: TextTable, surveys: Sequence[Survey]) -> None:
    numeric = [reading.name for reading in table.readings.values() if reading.notations]
    are_text = (each.kinds.get(name) in (TEXT, MIXED) for each in surveys for name in numeric)
    if table.options.decimal and not (numeric if table.options.format == "csv" else any(are_text)):
        log.warning("--decimal has no effect: no text in the input is read as a number")


def _second_pass(lines: DataFrame, table: TextTable, listing: Listing, folders: list[str]) -> DataFrame:
    """The table's columns, then those of the ``folders``, and then those of ``ROW_PLACE``."""
    order = zip(ROW_PLACE, (pa.string(), pa.int64(), pa.int64()), strict=True)
    schema = pa.schema([*table.schema, *((name, pa.string()) for name in folders), *order])
    read = functools.partial(_read, table, schema, listing.values_by_folder())
    return lines.mapInArrow(read, from_arrow_schema(schema))


def _read(
    table: TextTable,
    schema: pa.Schema,
    folders: Mapping[str, Mapping[str, Any]],
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    added = list(schema)[len(table.schema) : -1]
    for split, lines in _splits(batches, table.options.encoding):
        constants = {**folders[split.uri.rpartition("/")[0]], "_zs_file": split.uri, "_zs_start": split.start}
        done = 0
        for batch in table.batches(split.name, lines):
            extra = [pa.repeat(pa.scalar(constants.get(each.name), each.type), len(batch)) for each in added]
            numbers = pa.array(range(done, done + len(batch)), pa.int64())
            yield pa.RecordBatch.from_arrays([*batch.columns, *extra, numbers], schema=schema)
            done += len(batch)


def _where(
    rows: DataFrame, table: TextTable, condition: str, folders: Mapping[str, set[str | None]]
) -> DataFrame:
    """Applies ``--where``. A row that the condition cannot judge stays, so that it is written with its error."""
    seen_as = {name: F.col(column) for name, column in table.compared.items()}
    seen_as |= typed_folders(condition, folders)
    rows = filtered(rows, condition, seen_as, F.col(UNDECIDED) if table.compared else None)
    return rows.drop(UNDECIDED, *table.compared.values())


def _fail_on_a_problem(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if len(problems := batch.column(PROBLEM).drop_null()):
            raise BadRowsError(" ".join(problems[0].as_py()[:600].split()))
        yield batch


def _spread(rows: DataFrame, lines: DataFrame, count: int) -> DataFrame:
    """Gives every core a share of the rows of a few files, without changing their order."""
    if is_connect(rows.sparkSession):
        return rows
    tasks = min(rows.sparkSession.sparkContext.defaultParallelism, count // 32)
    if tasks <= lines.rdd.getNumPartitions():
        return rows
    return rows.repartitionByRange(tasks, *ROW_PLACE).sortWithinPartitions(*ROW_PLACE)


def _model_input(rows: DataFrame, table: TextTable, setup: Setup, needs: ModelNeeds) -> tuple[DataFrame, Any]:
    """The rows and the ``input`` for ``transform``. Their names and types are part of a keyed job's ``input_hash``.

    The cells usually go into one column, which is null in an unreadable row. Otherwise a model that takes missing
    values would answer for that row's other cells.
    """
    input, columns = table.input, columns_of(table.input)
    cells = [column_named(table.parsed.get(name, name)) for name in columns]

    def with_input(whole: Column) -> DataFrame:
        return rows.withColumn(_PARSED, F.when(F.col(PROBLEM).isNull(), whole)).drop(*table.parsed.values())

    if names_files_for_a_prompt(setup):
        input = only_column(input)
    elif setup.table and (not isinstance(input, str) or setup.table.find([input])):
        names = list(input) if isinstance(input, dict) else columns
        if isinstance(input, list) and not setup.table.is_open and not setup.table.find(names):
            names = setup.table.names  # A list without any of the model's names gives its columns in order.
        return with_input(
            F.struct(*(cell.alias(name) for cell, name in zip(cells, names, strict=True)))
        ), _PARSED
    if setup.info.takes_missing and not isinstance(input, dict) and table.has_number_inputs:
        return with_input(F.array(*cells)), _PARSED
    if not table.options.columns and _would_take_a_string(needs):
        return with_input(cells[0].cast("binary")), _PARSED  # As bytes, the record is decoded as a request.
    if not table.parsed and not table.compared:
        return rows, for_transform(rows, input, {})
    named = dict(zip(columns, cells, strict=True))
    rows = with_input(F.struct(*(cell.alias(name) for name, cell in named.items())))
    # ``transform`` binds fields by order if they have only some of the model's names. For columns it refuses that.
    own = list(needs.specs or setup.info.input_names[: setup.info.required_inputs])
    if isinstance(input, list) and len(input) == len(own) and 0 < len(same_names(input, own)) < len(own):
        input = dict(zip(input, input, strict=True))
    fields = {name: f"{_PARSED}.{name if name.isidentifier() else quoted(name)}" for name in columns}
    return rows, for_transform(rows, input, fields)


def _would_take_a_string(needs: ModelNeeds) -> bool:
    """Whether ``transform`` might hand a string column to this model as it is, without decoding it."""
    if table := table_in(needs.specs):
        return len(table.columns) == 1
    return not needs.specs or any(spec.dtype == STRING for spec in needs.specs.values())
