"""Results as a Parquet table."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.streaming import DataStreamWriter

from ...core.errors import ConfigError
from ...storage.hadoop import HadoopLocation
from ..base import Output, Sink, SinkSetup
from ..rows import BATCH_COLUMN, ResultRows
from .listing import SINK_LOG

_BATCH_FOLDER = f"{BATCH_COLUMN}="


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
    names = [name for name in folder.names() if name == SINK_LOG or not name.startswith(("_", "."))]
    if setup.by_batch:
        foreign = any(not name.startswith(_BATCH_FOLDER) for name in names)
    else:
        foreign = bool(names) and SINK_LOG not in names
    if foreign:
        raise ConfigError(
            f"{folder} holds files in another layout (a job that follows model versions has its own), "
            "and readers would see only part of the rows; choose a new output folder"
        )
    if (folder / SINK_LOG).names() and setup.checkpoint.last_planned_batch() < 0:
        raise ConfigError(
            f"{folder} was written under another checkpoint than {setup.checkpoint.root}, and Spark would "
            "drop this job's first batches as already written; use that checkpoint, or a new output folder"
        )
    if (
        not setup.by_batch
        and not (folder / SINK_LOG).names()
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
