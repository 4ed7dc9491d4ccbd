"""Writes scored rows as Parquet, JSON Lines or CSV, and counts them. In CSV it also disarms spreadsheet formulas."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame, DataFrameReader, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...core.errors import ConfigError, without_secrets
from ...core.tally import Tally
from ...spark.schema import column_named
from ..rows import ResultColumns, tally_of

_BY_SUFFIX = {
    "parquet": "parquet", "pq": "parquet", "csv": "csv", "tsv": "csv",
    "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl",
}  # fmt: skip
_CSV_OPTIONS = {
    "escape": '"',
    "ignoreLeadingWhiteSpace": "false",
    "ignoreTrailingWhiteSpace": "false",
    "lineSep": "\n",
}
_MICROSECONDS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
_HARMLESS = (
    r"[-+=@]+",  # a label such as - or ++
    r"[-+][^\W\d_]+",  # a label such as -ve
    r"[-+]?[$€£¥]?[\d.,:]*\d([eE][-+]?\d+)?\s?[%$€£¥]?",  # a number, an amount or an offset from UTC
    r"\+[\d\s()./-]+((x|ext\.?)\s*\d+)?",  # a phone number
    r"@\w[^(|\[]*",  # a handle, and text after it that calls no function and opens no program or file
)
"""These cells start as a formula does, but a spreadsheet runs nothing for them."""
_AFTER_A_SEMICOLON = r"(?<=;)(?==|[-+@][^;]*[(|])"
"""A spreadsheet that splits lines at semicolons starts a new cell after each, so a formula may start there."""
_BEFORE_A_FORMULA = (
    rf"^(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])(?!\s*({'|'.join(_HARMLESS)})\s*\Z)|{_AFTER_A_SEMICOLON}"
)
"""Matches the place before a formula. A ``'`` is put there, so that a spreadsheet takes the cell as text."""
_IN_JAVA = f"(?U){_BEFORE_A_FORMULA}"
"""The same pattern for Spark. The flag makes Java's character classes cover Unicode, as Python's do."""
_JSON_TEXT = r"^[{\[][^\x00-\x08\x0b\x0c\x0e-\x1f\ufffd]*[}\]]\s*\z"
"""Matches a JSON object or array. Invalid UTF-8 becomes U+FFFD, so a match has lost none of its bytes."""


def format_by_name(path: str) -> str | None:
    """The format that a path's suffix stands for, or None."""
    match = re.search(r"\.(\w+?)(\.gz|\.bz2)?/?$", path.lower())
    return _BY_SUFFIX.get(match[1]) if match else None


def exact_reader(spark: SparkSession) -> DataFrameReader:
    """A reader that takes a path literally and not as a glob. Hadoop's globs cannot match a path with a colon in it."""
    return spark.read.option("__globPaths__", False)


@dataclass(frozen=True)
class Writer:
    format: str
    results: ResultColumns
    partition_by: tuple[str, ...] = ()
    one_file: bool = False
    """The part files will be joined into one, so they get no header of their own."""
    delimiter: str = ","
    guards_formulas: bool = False
    options: Mapping[str, str] = field(default_factory=dict)

    def write(self, rows: DataFrame, path: str) -> None:
        if self.format != "parquet":
            rows = rows.select(*(self._guarded(each).alias(self._name(each.name)) for each in rows.schema))
        writer = rows.write.options(**self.options)
        writer = writer.partitionBy(*self.partition_by) if self.partition_by else writer
        if self.format == "parquet":
            writer.parquet(path)
        elif self.format == "jsonl":
            writer.options(**_MICROSECONDS).json(path, ignoreNullFields=False)
        else:
            writer.options(**_CSV_OPTIONS, **_MICROSECONDS).csv(
                path, header=not self.one_file, sep=self.delimiter
            )

    def write_and_count(self, scored: DataFrame, path: str, keys: Sequence[str] = ()) -> Tally:
        """Counts the rows on their way to the files, since a second action would score them again.

        Spark's ``Observation`` counts each partition of a write once, however often its task is tried.
        """
        totals = *self.results.totals(), self.guarded_cells(scored.schema)
        rows = self.results.without_timings(scored.observe(observation := Observation(), *totals))
        self.write(rows, path)
        counted = observation.get
        causes = self.results.causes_in(*self._errors_at(rows, path), keys) if counted["failed"] else ()
        return tally_of(counted, causes)

    def write_and_read_back(
        self, scored: DataFrame, path: str, keys: Sequence[str] = ()
    ) -> tuple[DataFrame, Tally]:
        """Writes Parquet into the work folder, and checks that every executor's rows can be read there."""
        tally, schema = self.write_and_count(scored, path, keys), self.results.without_timings(scored).schema
        written = exact_reader(scored.sparkSession).schema(schema).parquet(path)
        if (found := written.count()) != tally.rows:
            raise ConfigError(
                f"the executors wrote {tally.rows:,} rows to {without_secrets(path)}, and {found:,} can be read "
                "there; give a work_folder (--work-folder) that the driver and every executor share"
            )
        return written, tally

    def guarded_cells(self, schema: T.StructType) -> Column:
        """An aggregate that counts the cells that get a ``'``."""
        marks = [F.when(self._cell(each).rlike(_IN_JAVA), "'") for each in schema if self._may_run(each)]
        return F.sum(F.length(F.concat_ws("", *marks)) if marks else F.lit(0)).alias("guarded")

    def header(self, columns: list[str]) -> bytes:
        """The start of a file that is joined from part files. Only CSV has one."""
        line = io.StringIO()
        if self.format == "csv":
            csv.writer(line, delimiter=self.delimiter, lineterminator="\n").writerow(map(self._name, columns))
        return line.getvalue().encode()

    def _errors_at(self, rows: DataFrame, path: str) -> tuple[DataFrame, Column]:
        """Reads back the ``rows`` that were written. The column gives each one's error as ``stage: message``."""
        reader = exact_reader(rows.sparkSession).option("recursiveFileLookup", True)
        error = self.results.name("error")
        if self.format == "parquet":
            return reader.schema(rows.schema).parquet(path), self.results.error_text
        if self.format == "jsonl":
            return reader.schema(T.StructType([rows.schema[error]])).json(path), self.results.error_text
        names = [name for name in rows.columns if name not in self.partition_by]
        reader = reader.schema(", ".join(f"c{index} string" for index in range(len(names))))
        reader = reader.options(**_CSV_OPTIONS, sep=self.delimiter, header=not self.one_file, multiLine=True)
        return reader.csv(path), F.col(f"c{names.index(error)}")

    def _name(self, column: str) -> str:
        is_cell = self.guards_formulas and column not in self.partition_by
        return re.sub(_BEFORE_A_FORMULA, "'", column) if is_cell else column

    def _may_run(self, column: T.StructField) -> bool:
        """Whether a column's cells could be formulas. Binary ones are left alone, as a ' would spoil their base64."""
        if not self.guards_formulas or column.name in (*self.partition_by, self.results.name("timings")):
            return False
        return _as_text(F.lit(None), column.dataType) is not None and column.dataType != T.BinaryType()

    def _guarded(self, column: T.StructField) -> Column:
        value = self._cell(column)
        return F.regexp_replace(value, _IN_JAVA, "'") if self._may_run(column) else value

    def _cell(self, column: T.StructField) -> Column:
        """A column's values as they are written to CSV or JSON Lines, before formulas are guarded."""
        value = column_named(column.name)
        if self.results.reply and column.name == self.results.name("reply"):
            # A reply is written as it is if it is JSON, and otherwise as base64, which never starts with a bracket.
            # A raw reply may look like JSON by chance, so there only an error counts as JSON.
            is_json = value.cast("string").rlike(_JSON_TEXT)
            if getattr(self.results.reply, "name", self.results.reply) == "raw":
                is_json &= self.results.error.isNotNull()
            return F.when(is_json, value.cast("string")).otherwise(_base64(value))
        if self.format != "csv":
            return value
        if column.name == self.results.name("error"):
            return self.results.error_text
        return value if (as_text := _as_text(value, column.dataType)) is None else as_text


def _as_text(value: Column, type: T.DataType) -> Column | None:
    """The value as the text of a CSV cell. It is None for numbers, dates and the like, which Spark writes itself."""
    if isinstance(type, T.BinaryType):
        return _base64(value)
    if isinstance(type, T.ArrayType | T.StructType | T.MapType):
        return F.to_json(value, _MICROSECONDS)
    return value.cast("string") if isinstance(type, T.UserDefinedType | T.StringType | T.NullType) else None


def _base64(value: Column) -> Column:
    return F.regexp_replace(F.base64(value), r"\s", "")
