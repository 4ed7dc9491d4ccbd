"""CSV and JSON files as a DataFrame. Spark fetches their bytes, on any filesystem, and Python parses them.

Spark's own parsers lose rows in silence: all that follows a stray quote, or a second JSON value in a file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from ...batch.report import LeftOut
from ...core.errors import BadRowsError, ConfigError
from ...spark.session import is_connect, spark_settings
from ..condition import filtered, require_rows, typed_folders
from ..job import EXAMPLES, NoRowsError
from ..listing import FILE_URI, Listing, files_left_out, name_of
from ..selection import Wanted, matching, vector_columns
from . import kinds
from .layout import Needs, lay_out
from .records import TextOptions, text_lines
from .survey import Survey, survey_file
from .table import PROBLEM, UNDECIDED, TextTable

log = logging.getLogger(__name__)

SPLIT_JSON_LINES_OVER = 64 * 2**20
_ORDER = ("_zs_file", "_zs_start", "_zs_row")
_AFTER_BYTE = " after byte "


class Piece(NamedTuple):
    """A file, or the part of a large JSON Lines file that one task reads."""

    uri: str
    start: int

    @property
    def name(self) -> str:
        return f"{name_of(self.uri)}{_AFTER_BYTE}{self.start}" if self.start else name_of(self.uri)


@dataclasses.dataclass(frozen=True)
class TextRows:
    rows: DataFrame
    """In each file's order. ``PROBLEM`` says why a row is unreadable."""
    columns: list[str]
    """Those of the files and their folders."""
    table: TextTable
    left_out: tuple[LeftOut, ...]
    count: int | None


@contextlib.contextmanager
def text_rows(
    listing: Listing, wanted: Wanted, options: TextOptions, needs: Needs, *, verbatim: bool, strict: bool
) -> Iterator[TextRows]:
    """``strict`` raises an unreadable row's problem."""
    if options.format == "csv" and not options.columns:
        raise ConfigError(
            "give --column, the model's input: a column, or number columns such as a,b or 'pixel_*'"
        )
    with spark_settings(listing.spark, _reading_settings(listing, options)):
        lines = _lines(listing)
        surveys, options = _surveyed(lines, wanted, options, needs)
        left_out, count = listing.left_out + _left_out(listing, surveys), sum(each.rows for each in surveys)
        if not count:
            raise NoRowsError(left_out=left_out)
        table = lay_out(surveys, wanted, options, needs, verbatim)
        _note_an_idle_decimal(table, surveys)
        hidden = {*table.parsed.values(), *table.compared.values()}
        columns = [name for name in table.readings if name not in hidden]
        folders = listing.folder_values(columns)
        rows = _parsed(lines, table, listing, list(folders))
        if options.condition:
            rows = _where(rows, table, options.condition, folders)
            require_rows(rows, options.condition, left_out)
        rows = _spread(rows.mapInArrow(_stopping, rows.schema) if strict else rows, lines, count)
        known = None if options.condition else count
        yield TextRows(rows.drop(*_ORDER), [*columns, *folders], table, left_out, known)


def _surveyed(
    lines: DataFrame, wanted: Wanted, options: TextOptions, needs: Needs
) -> tuple[list[Survey], TextOptions]:
    """And the options, without the model's columns where JSON records turn out to be requests."""
    is_several = needs.table is not None or (
        _may_be_several(wanted) if isinstance(wanted, list) else bool(vector_columns(wanted))
    )
    surveys = _surveys(lines, options, numeric=options.format == "csv" or is_several)
    if not wanted and options.format == "jsonl" and options.columns and _hold_requests(surveys, options):
        options = dataclasses.replace(options, columns=(), optional=())
        surveys = _surveys(lines, options, numeric=False)
    return surveys, options


def _surveys(lines: DataFrame, options: TextOptions, numeric: bool) -> list[Survey]:
    found = lines.mapInArrow(functools.partial(_survey, options, numeric), "survey binary").collect()
    return sorted((pickle.loads(row.survey) for row in found), key=lambda survey: survey.name)


def _hold_requests(surveys: list[Survey], options: TextOptions) -> bool:
    """No record has any of the model's columns at its top."""
    return not any(matching(name, list(survey.kinds)) for survey in surveys for name in options.columns)


def _may_be_several(wanted: list[str]) -> bool:
    return len(wanted) > 1 or any(mark in "".join(wanted) for mark in "*?[")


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
    are_text = (each.kinds.get(name) in (kinds.TEXT, kinds.MIXED) for each in surveys for name in numeric)
    if table.options.decimal and not (numeric if table.options.format == "csv" else any(are_text)):
        log.warning("--decimal has no effect: no text in the input is read as a number")


def _reading_settings(listing: Listing, options: TextOptions) -> dict[str, str]:
    """One task reads a whole file, since only its start tells how to read the rest."""
    settings, files = {"spark.sql.caseSensitive": "true"}, listing.files
    largest = max((file.size for file in files), default=0)
    line_by_line = options.encoding == "utf-8" and all(f.uri.endswith((".jsonl", ".ndjson")) for f in files)
    if options.format == "jsonl" and line_by_line and largest > SPLIT_JSON_LINES_OVER:
        return settings
    whole = {
        "spark.sql.files.minPartitionNum": "1",
        "spark.sql.files.maxPartitionBytes": str(max(largest, 2**25)),
    }
    return settings | whole


def _lines(listing: Listing) -> DataFrame:
    text = listing.load("text", lineSep="\n")
    return text.select(FILE_URI, "_metadata.file_block_start", F.col("value").cast("binary"))


def _pieces(batches: Iterator[pa.RecordBatch], encoding: str) -> Iterator[tuple[Piece, Iterator[str]]]:
    def rows() -> Iterator[tuple[Any, ...]]:
        for batch in batches:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    for place, group in itertools.groupby(rows(), lambda row: row[:2]):
        piece = Piece(*place)
        yield piece, text_lines((row[2] for row in group), encoding)


def _survey(
    options: TextOptions, numeric: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for piece, lines in _pieces(batches, options.encoding):
        yield pa.RecordBatch.from_pydict(
            {"survey": [pickle.dumps(survey_file(piece.name, lines, options, numeric))]}
        )


def _parsed(lines: DataFrame, table: TextTable, listing: Listing, folders: list[str]) -> DataFrame:
    order = zip(_ORDER, (pa.string(), pa.int64(), pa.int64()), strict=True)
    schema = pa.schema([*table.schema, *((name, pa.string()) for name in folders), *order])
    return lines.mapInArrow(
        functools.partial(_read, table, schema, listing.values_by_folder()), from_arrow_schema(schema)
    )


def _read(
    table: TextTable,
    schema: pa.Schema,
    folders: Mapping[str, Mapping[str, Any]],
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    added = list(schema)[len(table.schema) : -1]
    for piece, lines in _pieces(batches, table.options.encoding):
        constants = {**folders[piece.uri.rpartition("/")[0]], "_zs_file": piece.uri, "_zs_start": piece.start}
        done = 0
        for batch in table.batches(piece.name, lines):
            extra = [
                pa.repeat(pa.scalar(constants.get(field.name), field.type), len(batch)) for field in added
            ]
            numbers = pa.array(range(done, done + len(batch)), pa.int64())
            yield pa.RecordBatch.from_arrays([*batch.columns, *extra, numbers], schema=schema)
            done += len(batch)


def _where(
    rows: DataFrame, table: TextTable, condition: str, folders: Mapping[str, set[str | None]]
) -> DataFrame:
    """A row that the condition cannot judge stays, with its problem."""
    seen_as = {name: F.col(column) for name, column in table.compared.items()} | typed_folders(
        condition, folders
    )
    rows = filtered(rows, condition, seen_as, F.col(UNDECIDED) if table.compared else None)
    return rows.drop(UNDECIDED, *table.compared.values())


def _stopping(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if len(problems := batch.column(PROBLEM).drop_null()):
            raise BadRowsError(" ".join(problems[0].as_py()[:600].split()))
        yield batch


def _spread(rows: DataFrame, lines: DataFrame, count: int) -> DataFrame:
    """Give every core a share of a few files, without changing the order of the rows."""
    if is_connect(rows.sparkSession):
        return rows
    tasks = min(rows.sparkSession.sparkContext.defaultParallelism, count // 32)
    if tasks <= lines.rdd.getNumPartitions():
        return rows
    return rows.repartitionByRange(tasks, *_ORDER).sortWithinPartitions(*_ORDER)
