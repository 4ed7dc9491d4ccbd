"""Keeping many small nights from leaving ever more small files."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping

from pyspark.sql import SparkSession

from ...core.errors import describe
from ...spark.failures import explain
from ...spark.schema import quoted
from ...spark.session import spark_settings
from .catalog import TableName

log = logging.getLogger(__name__)

FILE_BYTES = 64 * 2**20
_SMALL_BYTES = FILE_BYTES // 4
_MOST_SMALL_FILES = 8
"""In one partition. Joining them sooner would rewrite the same rows every night."""


def small_files_to_join(sizes: Mapping[str, int]) -> set[str]:
    """Of a Parquet folder, given each file's URI and size."""
    by_folder = defaultdict(list)
    for uri, size in sizes.items():
        if size < _SMALL_BYTES:
            by_folder[uri.rpartition("/")[0]].append(uri)
    return {uri for small in by_folder.values() if len(small) >= _MOST_SMALL_FILES for uri in small}


def compact_table(spark: SparkSession, name: TableName, format: str | None) -> None:
    """By the format's own command, which changes no row. The run has published, so a failure here is not the run's."""
    try:
        if format == "delta" and _is_delta_due(spark, name):
            with spark_settings(spark, {"spark.databricks.delta.optimize.minFileSize": str(_SMALL_BYTES)}):
                spark.sql(f"OPTIMIZE {name}")
        elif format == "iceberg":
            options = (
                f"map('min-input-files', '{_MOST_SMALL_FILES}', 'min-file-size-bytes', '{_SMALL_BYTES}')"
            )
            table = str(name).replace("\\", "\\\\").replace("'", "\\'")
            procedure = f"{quoted(name.parts[0])}.system.rewrite_data_files"
            spark.sql(f"CALL {procedure}(table => '{table}', options => {options})")
    except Exception as error:
        log.warning("the small files of %s were not joined: %s", name, explain(error) or describe(error))


def _is_delta_due(spark: SparkSession, name: TableName) -> bool:
    """OPTIMIZE joins any two small files, so it waits for some nights."""
    latest = spark.sql(f"DESCRIBE HISTORY {name} LIMIT {_MOST_SMALL_FILES}").select("operation").collect()
    return len(latest) == _MOST_SMALL_FILES and all(commit.operation != "OPTIMIZE" for commit in latest)
