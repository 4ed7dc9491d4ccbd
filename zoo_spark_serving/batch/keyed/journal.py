"""Scored rows that are not published yet. Each task commits its own file, so a crash loses only running tasks."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...spark.session import spark_settings
from ..outputs.base import check_all_arrived, write_and_count
from ..outputs.workspace import ANSWERS, Workspace
from ..outputs.writer import Writer
from ..paths import exact_reader
from ..report import Report
from ..results import ResultColumns

JOURNAL_VERSION = 1
INPUT_HASH = "_zs_input_hash"

# Hadoop's second algorithm moves a task's file into place when the task ends, and not when the job does.
_COMMIT_BY_TASK = {
    "mapreduce.fileoutputcommitter.algorithm.version": "2",
    "spark.sql.parquet.output.committer.class": "org.apache.parquet.hadoop.ParquetOutputCommitter",
}
_SHORT_LIVED = {"parquet.enable.dictionary": "false"}
_PLAIN_PROTOCOL = {
    "spark.sql.sources.commitProtocolClass": (
        "org.apache.spark.sql.execution.datasources.SQLHadoopMapReduceCommitProtocol"
    )
}


class Journal:
    def __init__(self, spark: SparkSession, workspace: Workspace, schema: T.StructType, job: str) -> None:
        """Only runs with the same ``schema`` and the same description of their ``job`` share their work."""
        digest = hashlib.sha256(f"{job} {schema.simpleString()}".encode()).hexdigest()[:16]
        self._spark, self._schema = spark, schema
        self._folder = workspace.folder / f"{ANSWERS}v{JOURNAL_VERSION}-{digest}"

    def earlier(self) -> DataFrame | None:
        runs = [str(self._folder / name) for name in self._folder.names()]
        return exact_reader(self._spark).schema(self._schema).parquet(*runs) if runs else None

    def add(self, scored: DataFrame, results: ResultColumns, keys: Sequence[str]) -> tuple[DataFrame, Report]:
        """Gives the rows as they were written."""
        path = str(self._folder / uuid.uuid4().hex)
        with spark_settings(self._spark, _PLAIN_PROTOCOL):
            report = write_and_count(
                scored,
                results,
                Writer("parquet", results, options=_COMMIT_BY_TASK | _SHORT_LIVED),
                path,
                keys,
            )
        written = exact_reader(self._spark).schema(self._schema).parquet(path)
        check_all_arrived(written.count(), report.rows, path)
        return written, report


def input_hash(rows: DataFrame, inputs: Sequence[Column]) -> Column:
    """So that a row that was mended after a failed run does not get the answer to its old input."""
    types = [field.dataType.json() for field in rows.select(*inputs).schema]
    hashable = (
        F.to_json(F.struct(column)) if '"map"' in type or '"variant"' in type else column
        for column, type in zip(inputs, types, strict=True)
    )
    return F.xxhash64(*hashable, *(column.isNull() for column in inputs))
