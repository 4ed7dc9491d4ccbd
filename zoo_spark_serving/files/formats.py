"""Which format a path holds."""

from __future__ import annotations

from pyspark.sql import SparkSession

from ..batch.paths import format_by_name
from ..core.errors import ConfigError
from ..spark.table_folders import table_folder_of
from .listing import list_files


def input_format(spark: SparkSession, path: str) -> str:
    """By the path's own name, else by the names of the files in it, else by those in its subfolders."""
    if (table := table_folder_of(spark, path)) and table.format == "delta":
        return "delta"
    if found := format_by_name(path):
        return found
    files = list_files(spark, path).files
    formats = {format_by_name(file.name) for file in [file for file in files if not file.is_nested] or files}
    if len(formats) != 1 or None in formats:
        raise ConfigError(
            f"{path} does not tell its format by its file names; give --input-format parquet, jsonl, csv or files"
        )
    return str(formats.pop())
