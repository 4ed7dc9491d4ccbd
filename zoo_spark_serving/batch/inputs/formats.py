"""Which format a path holds."""

from __future__ import annotations

from pyspark.sql import SparkSession

from ...errors import ConfigError
from ...spark.parquet.table_folders import table_folder_of
from ..paths import format_by_name, literal


def input_format(spark: SparkSession, path: str) -> str:
    """By the path's own name, else by the names of the files in it."""
    if (table := table_folder_of(spark, path)) and table.format == "delta":
        return "delta"
    if found := format_by_name(path):
        return found
    files = spark.read.format("binaryFile").load(literal(path)).inputFiles()
    formats = {format_by_name(file) for file in files}
    if len(formats) != 1 or None in formats:
        what = "is empty" if not files else "does not tell its format by its file names"
        raise ConfigError(f"{path} {what}; give --input-format parquet, jsonl, csv or files")
    return str(formats.pop())
