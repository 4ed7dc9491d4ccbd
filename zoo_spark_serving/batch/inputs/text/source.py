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
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from ....errors import BadRowsError, ConfigError
from ....spark.session import spark_settings
from ....spark.shipping import is_connect
from ..selection import Wanted, matching
from .records import TextOptions, text_lines
from .survey import Survey, survey_file
from .table import PROBLEM, Needs, TextTable, lay_out

log = logging.getLogger(__name__)

SPLIT_JSON_LINES_OVER = 64 * 2**20
_ORDER = ("_zs_file", "_zs_start", "_zs_row")


class Piece(NamedTuple):
    """A file, or the part of a large JSON Lines file that one task reads."""

    path: str
    start: int
    folders: Mapping[str, str]
    """The values of its ``name=value`` folders."""

    @property
    def name(self) -> str:
        path = unquote(self.path).removeprefix("file://").removeprefix("file:")
        return f"{path} after byte {self.start}" if self.start else path


@contextlib.contextmanager
def text_table(
    spark: SparkSession,
    path: str,
    wanted: Wanted,
    options: TextOptions,
    needs: Needs,
    *,
    verbatim: bool,
    strict: bool,
) -> Iterator[tuple[DataFrame, TextTable]]:
    """The rows in each file's order. ``PROBLEM`` says why a row is unreadable; ``strict`` raises that."""
    if options.format == "csv" and not options.columns:
        raise ConfigError(
            "give --column, the model's input: a column, or number columns such as a,b or 'pixel_*'"
        )
    with spark_settings(spark, _reading_settings(spark, path, options)):
        lines = _lines(spark, path)
        is_several = needs.table is not None or (isinstance(wanted, list) and _may_be_several(wanted))
        surveys = _surveys(lines, options, numeric=options.format == "csv" or is_several)
        if not wanted and options.format == "jsonl" and options.columns and _hold_requests(surveys, options):
            options = dataclasses.replace(options, columns=(), optional=())
            surveys = _surveys(lines, options, numeric=False)
        for survey in [survey for survey in surveys if survey.titles][:3]:
            log.warning("%s: skipped above the header: %s", survey.name, ", ".join(survey.titles))
        table = lay_out(surveys, wanted, options, needs, verbatim)
        folders = [name for name in lines.columns[3:] if name not in table.types]
        schema = _schema(table, folders)
        rows = lines.mapInArrow(functools.partial(_read, table, schema, strict), from_arrow_schema(schema))
        yield _spread(rows, lines, sum(survey.rows for survey in surveys)).drop(*_ORDER), table


def _surveys(lines: DataFrame, options: TextOptions, numeric: bool) -> list[Survey]:
    found = lines.mapInArrow(functools.partial(_survey, options, numeric), "survey binary").collect()
    return sorted((pickle.loads(row.survey) for row in found), key=lambda survey: survey.name)


def _hold_requests(surveys: list[Survey], options: TextOptions) -> bool:
    """No record has any of the model's columns at its top."""
    return not any(matching(name, list(survey.kinds)) for survey in surveys for name in options.columns)


def _may_be_several(wanted: list[str]) -> bool:
    return len(wanted) > 1 or any(mark in "".join(wanted) for mark in "*?[")


def _reading_settings(spark: SparkSession, path: str, options: TextOptions) -> dict[str, str]:
    """One task reads a whole file, since only its start tells how to read the rest."""
    settings = {
        "spark.sql.caseSensitive": "true",
        "spark.sql.sources.partitionColumnTypeInference.enabled": "false",
    }
    files = spark.read.format("binaryFile").load(path).select("path", "length").collect()
    if not files:
        raise ConfigError(
            f"the input has no rows: {path} is empty, or hidden by a name that starts with _ or ."
        )
    largest = max(file.length for file in files)
    line_by_line = options.encoding == "utf-8" and all(f.path.endswith((".jsonl", ".ndjson")) for f in files)
    if options.format == "jsonl" and line_by_line and largest > SPLIT_JSON_LINES_OVER:
        return settings
    whole = {
        "spark.sql.files.minPartitionNum": "1",
        "spark.sql.files.maxPartitionBytes": str(max(largest, 2**25)),
    }
    return settings | whole


def _lines(spark: SparkSession, path: str) -> DataFrame:
    text = spark.read.text(path, lineSep="\n")
    return text.select(
        F.col("_metadata.file_path").alias("_zs_file"),
        F.col("_metadata.file_block_start").alias("_zs_start"),
        F.col("value").cast("binary"),
        *text.columns[1:],
    )


def _pieces(batches: Iterator[pa.RecordBatch], encoding: str) -> Iterator[tuple[Piece, Iterator[str]]]:
    def rows() -> Iterator[tuple[Any, ...]]:
        for batch in batches:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    if (first := next(batches, None)) is None:
        return
    folders, batches = first.schema.names[3:], itertools.chain([first], batches)
    for (path, start, *values), group in itertools.groupby(rows(), lambda row: row[:2] + row[3:]):
        piece = Piece(path, start, dict(zip(folders, values, strict=True)))
        yield piece, text_lines((row[2] for row in group), encoding)


def _survey(
    options: TextOptions, numeric: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for piece, lines in _pieces(iter(batches), options.encoding):
        yield pa.RecordBatch.from_pydict(
            {"survey": [pickle.dumps(survey_file(piece.name, lines, options, numeric))]}
        )


def _schema(table: TextTable, folders: list[str]) -> pa.Schema:
    order = zip(_ORDER, (pa.string(), pa.int64(), pa.int64()), strict=True)
    return pa.schema([*table.schema, *((name, pa.string()) for name in folders), *order])


def _read(
    table: TextTable, schema: pa.Schema, strict: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for piece, lines in _pieces(iter(batches), table.options.encoding):
        constants = {**piece.folders, "_zs_file": piece.path, "_zs_start": piece.start}
        added = list(schema)[len(table.schema) : -1]
        done = 0
        for batch in table.batches(piece.name, lines):
            if strict and len(problems := batch.column(PROBLEM).drop_null()):
                raise BadRowsError(" ".join(problems[0].as_py()[:600].split()))
            extra = [pa.repeat(pa.scalar(constants[field.name], field.type), len(batch)) for field in added]
            numbers = pa.array(range(done, done + len(batch)), pa.int64())
            yield pa.RecordBatch.from_arrays([*batch.columns, *extra, numbers], schema=schema)
            done += len(batch)


def _spread(rows: DataFrame, lines: DataFrame, count: int) -> DataFrame:
    """Give every core a share of a few files, without changing the order of the rows."""
    if is_connect(rows.sparkSession):
        return rows
    tasks = min(rows.sparkSession.sparkContext.defaultParallelism, count // 32)
    if tasks <= lines.rdd.getNumPartitions():
        return rows
    return rows.repartitionByRange(tasks, *_ORDER).sortWithinPartitions(*_ORDER)
