"""Requests from the files that appear in a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamReader

from ...core.errors import ConfigError
from ...spark.schema import column_named
from ...storage.hadoop import WITHOUT_CHECKSUMS, HadoopLocation
from ..base import Messages, Sink, Source, Tracker
from ..checkpoint import Checkpoint
from .listing import is_hidden, list_files, usual_partitions
from .sink import ParquetSink
from .tracking import FileTracker, check_partitions

FILE_KINDS = ("lines", "whole", "parquet")
_BINARY_FILE_SCHEMA = "path string, modificationTime timestamp, length long, content binary"
_ANY_AGE = "365000d"
"""By default, Spark passes over a file that is a week older than the newest."""


@dataclass(frozen=True)
class FileSource(Source):
    """Reads the files that appear in a folder and its subfolders.

    Each name is read once. A file that cannot be read, or that changes afterwards, stops the job.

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
        if pattern := re.search(r"[][{}*?\\]", str(HadoopLocation(spark, folder).qualified())):
            raise ConfigError(
                f"Spark would take the {pattern[0]!r} in the path of {folder} for a pattern, and miss its files; "
                "rename the folder, or name a link to it"
            )
        reader = spark.readStream.options(
            maxFilesPerTrigger=max_batch, maxFileAge=_ANY_AGE, recursiveFileLookup=True
        )
        if self.kind == "parquet":
            return self._rows(_parquet_stream(spark, reader, folder))
        reader = reader.options(**WITHOUT_CHECKSUMS)  # Such files often have a time in their names.
        if self.kind == "whole":
            frame = reader.format("binaryFile").schema(_BINARY_FILE_SCHEMA).load(folder)
            frame = frame.selectExpr("content AS value", "path AS file")
        else:
            frame = reader.text(folder).selectExpr(
                "CAST(value AS BINARY) AS value", "_metadata.file_path AS file"
            )
        return Messages(frame, "value", F.col("file").cast("binary"), {"file": F.col("file")})

    def check_apart(self, spark: SparkSession, sink: Sink, checkpoint: Checkpoint) -> None:
        folder, written = HadoopLocation(spark, os.fspath(self.folder)), {"checkpoint": checkpoint.root}
        if isinstance(sink, ParquetSink):
            written["output"] = HadoopLocation(spark, os.fspath(sink.folder))
        for what, place in written.items():
            if _is_read_with(place.qualified(), folder.qualified()) or _is_read_with(
                place.resolved(), folder.resolved()
            ):
                raise ConfigError(
                    f"the {what} {place} lies in the input folder {folder}, so the job would score its own files "
                    "without end; move it out of that folder"
                )

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        return FileTracker(HadoopLocation(spark, os.fspath(self.folder)), self.kind, checkpoint)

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


def _is_read_with(place: HadoopLocation, folder: HadoopLocation) -> bool:
    inner, outer = (str(each).rstrip("/") + "/" for each in (place, folder))
    return inner.startswith(outer) and not any(map(is_hidden, inner.removeprefix(outer).split("/")))


def _parquet_stream(spark: SparkSession, reader: DataStreamReader, folder: str) -> DataFrame:
    """Spark reads either any subfolder, or only those like ``day=1`` and takes columns from their names."""
    if not (files := list_files(place := HadoopLocation(spark, folder)).visible):
        raise ConfigError(
            f"{folder} has no Parquet file yet to take the schema from; one with no rows will do"
        )
    check_partitions(place, files, partitions := usual_partitions(files))
    is_plain = not partitions
    schema = spark.read.option("recursiveFileLookup", is_plain).parquet(folder).schema
    return reader.option("recursiveFileLookup", is_plain).schema(schema).parquet(folder)
