"""Requests from files that appear in a folder, and results as a Parquet table."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ..errors import ConfigError
from ..spark.schema import column_named
from ..storage.hadoop import HadoopLocation
from .base import Messages, Output, Sink, SinkSetup, Source
from .rows import BATCH_COLUMN, ResultRows

FILE_KINDS = ("lines", "whole", "parquet")
_BINARY_FILE_SCHEMA = "path string, modificationTime timestamp, length long, content binary"
_SINK_LOG = "_spark_metadata"
_BATCH_FOLDER = f"{BATCH_COLUMN}="


@dataclass(frozen=True)
class FileSource(Source):
    """Reads the files that appear in a folder.

    Args:
        folder: Write each file under a name that starts with ``.`` or ``_``, then rename it.
        kind: A request is a line (``"lines"``), a file (``"whole"``) or a row (``"parquet"``).
        column: The Parquet column to score. Without it, those that the model or ``fields`` names.
    """

    folder: str | os.PathLike[str]
    _: KW_ONLY
    kind: str = "lines"
    column: str | None = None

    chosen_by = "input"
    default_max_batch = 100

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> FileSource:
        kind = job["input_kind"] or ("parquet" if job["column"] else "lines")
        return cls(job["input"], kind=kind, column=job["column"])

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        if self.kind not in FILE_KINDS:
            raise ConfigError(
                f"the kind of input files must be one of {', '.join(FILE_KINDS)}, got {self.kind!r}"
            )
        if self.column is not None and self.kind != "parquet":
            raise ConfigError(
                f"only Parquet files have columns, but the kind of input files is {self.kind!r}"
            )
        folder = os.fspath(self.folder)
        if not HadoopLocation(spark, folder).is_folder():
            raise ConfigError(f"the input folder {folder} does not exist")
        reader = spark.readStream.option("maxFilesPerTrigger", max_batch)
        if self.kind == "parquet":
            return self._rows(reader.schema(_parquet_schema(spark, folder)).parquet(folder))
        if self.kind == "whole":
            frame = reader.format("binaryFile").schema(_BINARY_FILE_SCHEMA).load(folder)
            frame = frame.selectExpr("content AS value", "path AS file")
        else:
            frame = reader.text(folder).selectExpr(
                "CAST(value AS BINARY) AS value", "_metadata.file_path AS file"
            )
        return Messages(frame, "value", F.col("file").cast("binary"), {"file": F.col("file")})

    def _rows(self, frame: DataFrame) -> Messages:
        if self.column is not None and self.column not in frame.columns:
            raise ConfigError(
                f"name the column to score, one of {', '.join(frame.columns)}; got {self.column!r}"
            )
        encoded = self.column is not None and dict(frame.dtypes)[self.column] in ("binary", "string")
        carried = tuple(name for name in frame.columns if name != self.column)
        scored = [column_named(self.column)] if self.column else map(column_named, carried)
        return Messages(
            frame.selectExpr("*", "_metadata.file_path AS _file", "_metadata.row_index AS _row"),
            input=self.column,
            key=F.col("_file").cast("binary"),
            envelope=None if encoded else F.to_json(F.struct(*scored)).cast("binary"),
            origin={"file": F.col("_file"), "row": F.col("_row")},
            carried=carried,
            named=carried,
            holds_requests=encoded,
        )


def _parquet_schema(spark: SparkSession, folder: str) -> object:
    if all(name.startswith(("_", ".")) for name in HadoopLocation(spark, folder).names()):
        raise ConfigError(
            f"{folder} has no Parquet file yet to take the schema from; one with no rows will do"
        )
    return spark.read.parquet(folder).schema


@dataclass(frozen=True)
class ParquetSink(Sink):
    """Writes a row for each message to Parquet files in ``folder``, exactly once.

    A failed message has its ``error`` and its ``original`` bytes.
    """

    folder: str | os.PathLike[str]

    chosen_by = "output"

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> ParquetSink:
        if job["reply"]:
            raise ConfigError(
                "--reply needs --output-topic or --redis: a Parquet table holds typed predictions"
            )
        return cls(job["output"])

    def open(self, setup: SinkSetup) -> Output:
        folder = HadoopLocation(setup.spark, os.fspath(self.folder))
        _check_layout(folder, setup)
        return _ParquetOutput(folder, setup)


def _check_layout(folder: HadoopLocation, setup: SinkSetup) -> None:
    """In each of these cases Spark would go on in silence, and rows would be missing for readers."""
    names = [name for name in folder.names() if name == _SINK_LOG or not name.startswith(("_", "."))]
    if setup.by_batch:
        foreign = any(not name.startswith(_BATCH_FOLDER) for name in names)
    else:
        foreign = bool(names) and _SINK_LOG not in names
    if foreign:
        raise ConfigError(
            f"{folder} holds files in another layout (a job that follows model versions has its own), "
            "and readers would see only part of the rows; choose a new output folder"
        )
    if (folder / _SINK_LOG).names() and setup.checkpoint.last_planned_batch() < 0:
        raise ConfigError(
            f"{folder} was written under another checkpoint than {setup.checkpoint.root}, and Spark would "
            "drop this job's first batches as already written; use that checkpoint, or a new output folder"
        )
    if (
        not setup.by_batch
        and not (folder / _SINK_LOG).names()
        and setup.checkpoint.last_committed_batch() >= 0
    ):
        raise ConfigError(
            f"the batches that the checkpoint {setup.checkpoint.root} has done went elsewhere than {folder}, and "
            "Spark cannot read a folder that lacks the first of them; give the job a new checkpoint"
        )


class _ParquetOutput(Output):
    def __init__(self, folder: HadoopLocation, setup: SinkSetup) -> None:
        self._folder, self._rows = str(folder), ResultRows(setup)

    def stream(self, scored: DataFrame) -> DataStreamWriter:
        return self._rows.of(scored).writeStream.format("parquet").option("path", self._folder)

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        """A replay replaces its batch's folder."""
        folder = f"{self._folder}/{_BATCH_FOLDER}{self._rows.batch_name(batch_id)}"
        self._rows.of(scored).write.mode("overwrite").parquet(folder)
