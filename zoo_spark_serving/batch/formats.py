"""Which format a path holds."""

from __future__ import annotations

import os
import re

from pyspark.sql import SparkSession

from ..errors import ConfigError

_BY_SUFFIX = {
    "parquet": "parquet", "pq": "parquet", "csv": "csv", "tsv": "csv",
    "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl",
}  # fmt: skip


def format_by_name(path: str) -> str | None:
    match = re.search(r"\.(\w+?)(\.gz|\.bz2)?/?$", path.lower())
    return _BY_SUFFIX.get(match[1]) if match else None


def literal(path: str) -> str:
    """Spark reads every path as a pattern, so it would not find ``scores [1].csv``."""
    return escaped(path) if os.path.exists(path) else path


def escaped(path: str) -> str:
    return re.sub(r"([\[\]{}*?\\])", r"\\\1", path)


def input_format(spark: SparkSession, path: str) -> str:
    """By the path's own name, else by the names of the files in it."""
    if found := format_by_name(path):
        return found
    files = spark.read.format("binaryFile").load(literal(path)).inputFiles()
    formats = {format_by_name(file) for file in files}
    if len(formats) != 1 or None in formats:
        what = "is empty" if not files else "does not tell its format by its file names"
        raise ConfigError(f"{path} {what}; give --input-format parquet, jsonl, csv or files")
    return str(formats.pop())
