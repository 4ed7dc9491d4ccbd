"""Writing a scored table in each format, and reading its errors back."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..spark.schema import column_named
from .formats import escaped

_CSV_OPTIONS = {"escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}


@dataclass(frozen=True)
class Writer:
    rows: DataFrame
    format: str
    error: str
    reply: str | None
    """The names of those columns."""
    one_file: bool
    """The parts will be joined, so they get no header each."""
    delimiter: str = ","

    def write(self, path: str) -> None:
        if self.format == "parquet":
            self.rows.write.parquet(path)
            return
        cells = self.rows.select(*(self._cell(field).alias(field.name) for field in self.rows.schema))
        if self.format == "jsonl":
            cells.write.json(path, ignoreNullFields=False)
        else:
            cells.write.options(**_CSV_OPTIONS).csv(path, header=not self.one_file, sep=self.delimiter)

    def header(self) -> bytes:
        line = io.StringIO()
        if self.format == "csv":
            csv.writer(line, delimiter=self.delimiter, lineterminator="\n").writerow(self.rows.columns)
        return line.getvalue().encode()

    def written_errors(self, path: str) -> DataFrame:
        """Each row's ``stage: message``, or null. Reading them back spares a second scoring."""
        reader, names = self.rows.sparkSession.read, self.rows.columns
        if self.format == "csv":
            reader = reader.schema(", ".join(f"c{index} string" for index in range(len(names))))
            reader = reader.options(
                **_CSV_OPTIONS, sep=self.delimiter, header=not self.one_file, multiLine=True
            )
            return reader.csv(escaped(path)).select(F.col(f"c{names.index(self.error)}").alias("error"))
        reader = reader.schema(T.StructType([self.rows.schema[self.error]]))
        written = reader.format("json" if self.format == "jsonl" else "parquet").load(escaped(path))
        return written.select(_one_text(column_named(self.error)).alias("error"))

    def _cell(self, field: T.StructField) -> Column:
        value = column_named(field.name)
        if field.name == self.reply:
            # Base64 never starts with a bracket, so a reader can tell the two apart.
            text = value.cast("string")
            return F.when(text.rlike(r"^[{\[]"), text).otherwise(_base64(value))
        if self.format == "jsonl":
            return value
        if field.name == self.error:
            return _one_text(value)
        if isinstance(field.dataType, T.BinaryType):
            return _base64(value)
        if isinstance(field.dataType, T.UserDefinedType):
            return value.cast("string")
        return (
            F.to_json(value) if isinstance(field.dataType, T.ArrayType | T.StructType | T.MapType) else value
        )


def _one_text(error: Column) -> Column:
    return F.concat(error["stage"], F.lit(": "), error["message"])


def _base64(value: Column) -> Column:
    return F.regexp_replace(F.base64(value), r"\s", "")
