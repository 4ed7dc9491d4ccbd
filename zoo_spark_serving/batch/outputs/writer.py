"""Writing a scored table in each format, and reading its errors back."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...spark.schema import column_named
from ..causes import as_one_text
from ..paths import exact_reader
from ..results import ResultColumns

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
_BEFORE_A_FORMULA = r"^(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])(?![-+]?\d*[.,]?\d+([eE][-+]?\d+)?$)|(?<=;)(?==)"
"""Not a number such as -1. A spreadsheet that splits at semicolons starts a cell after each."""


@dataclass(frozen=True)
class Writer:
    format: str
    results: ResultColumns
    partition_by: tuple[str, ...] = ()
    one_file: bool = False
    """The parts will be joined, so they get no header each."""
    delimiter: str = ","
    guards_kept_text: bool = False
    options: Mapping[str, str] = field(default_factory=dict)

    def write(self, rows: DataFrame, path: str) -> None:
        if self.format != "parquet":
            rows = rows.select(*(self._cell(each).alias(self._name(each.name)) for each in rows.schema))
        writer = rows.write.options(**self.options)
        writer = writer.partitionBy(*map(self._name, self.partition_by)) if self.partition_by else writer
        if self.format == "parquet":
            writer.parquet(path)
        elif self.format == "jsonl":
            writer.options(**_MICROSECONDS).json(path, ignoreNullFields=False)
        else:
            writer.options(**_CSV_OPTIONS, **_MICROSECONDS).csv(
                path, header=not self.one_file, sep=self.delimiter
            )

    def header(self, columns: list[str]) -> bytes:
        line = io.StringIO()
        if self.format == "csv":
            csv.writer(line, delimiter=self.delimiter, lineterminator="\n").writerow(map(self._name, columns))
        return line.getvalue().encode()

    def errors_at(self, rows: DataFrame, path: str) -> tuple[DataFrame, Column]:
        """The ``rows`` that were written, and in them each one's ``stage: message``."""
        reader, error = (
            exact_reader(rows.sparkSession).option("recursiveFileLookup", True),
            self.results.name("error"),
        )
        if self.format == "csv":
            names = [name for name in rows.columns if name not in self.partition_by]
            reader = reader.schema(", ".join(f"c{index} string" for index in range(len(names))))
            reader = reader.options(
                **_CSV_OPTIONS, sep=self.delimiter, header=not self.one_file, multiLine=True
            )
            return reader.csv(path), F.col(f"c{names.index(error)}")
        reader = reader.schema(
            rows.schema if self.format == "parquet" else T.StructType([rows.schema[error]])
        )
        written = reader.format("json" if self.format == "jsonl" else "parquet").load(path)
        return written, as_one_text(self.results.error)

    def _name(self, column: str) -> str:
        return re.sub(_BEFORE_A_FORMULA, "'", column) if self.guards_kept_text else column

    def _cell(self, column: T.StructField) -> Column:
        value = column_named(column.name)
        if self.results.reply and column.name == self.results.name("reply"):
            # Base64 never starts with a bracket, so a reader can tell the two apart.
            text = value.cast("string")
            value = F.when(text.rlike(r"^[{\[]"), text).otherwise(_base64(value))
        elif self.format == "csv" and column.name == self.results.name("error"):
            value = as_one_text(value)
        elif self.format == "csv" and (as_text := _as_text(value, column.dataType)) is not None:
            value = as_text
        else:
            return value
        is_ours = self.results.is_result(column.name) or column.name == self.results.name("shadow")
        is_guarded = self.format == "csv" and (is_ours or self.guards_kept_text)
        return F.regexp_replace(value, _BEFORE_A_FORMULA, "'") if is_guarded else value


def _as_text(value: Column, type: T.DataType) -> Column | None:
    """None for numbers, dates and the like, which the CSV writer spells."""
    if isinstance(type, T.BinaryType):
        return _base64(value)
    if isinstance(type, T.ArrayType | T.StructType | T.MapType):
        return F.to_json(value, _MICROSECONDS)
    return value.cast("string") if isinstance(type, T.UserDefinedType | T.StringType | T.NullType) else None


def _base64(value: Column) -> Column:
    return F.regexp_replace(F.base64(value), r"\s", "")
