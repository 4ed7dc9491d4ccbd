"""The sinks that make a row for each message: a Parquet folder, a catalog table, and a function.

A failed message's row has its ``error`` and its ``original`` bytes, so that row is its dead letter.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ..batch.outputs.catalog import TableName, describe_table
from ..core.errors import ConfigError
from ..spark.schema import column_named, quoted
from ..storage.hadoop import HadoopLocation
from .base import Output, Sink, SinkSetup
from .task import KEPT

BATCH_COLUMN = "micro_batch"
SINK_LOG = "_spark_metadata"
"""The subfolder in which Spark's own file sink lists the files that it has finished."""


class _RowOutput(Output):
    """Chooses the columns of the rows, for all three sinks."""

    def __init__(self, setup: SinkSetup) -> None:
        messages, self._checkpoint = setup.messages, setup.checkpoint
        self._origin = {f"source_{name}": value for name, value in messages.origin.items()}
        # A file's key would only repeat its source_file.
        ours = {} if "file" in messages.origin else {"key": messages.key}
        ours |= self._origin | {name: F.col(name) for name in ("prediction", "error", "model_version")}
        original = (each for each in (messages.envelope, messages.request()) if each is not None)
        ours["original"] = F.when(F.col("error").isNotNull(), F.coalesce(*original))
        if clashes := [name for name in messages.carried if name.lower() in ours]:
            raise ConfigError(f"the input has a column {clashes[0]!r}, a name that the output table needs")
        carried = {name: column_named(name) for name in messages.carried}
        # A kept column that the rows have anyway is no clash.
        kept = {name: value for name, value in setup.kept.items() if str(value) != str(carried.get(name))}
        taken = {name.lower() for name in (*ours, *carried, BATCH_COLUMN)}
        if clashes := [name for name in kept if name.lower() in taken]:
            raise ConfigError(
                f"keep: the output table has a column {clashes[0]!r} of its own; give the field another name, "
                f"as in {{'event_{clashes[0]}': {clashes[0]!r}}}"
            )
        self._columns, self._taken = kept | carried | ours, taken
        self._not_extras = {*messages.frame.columns, "prediction", "error", "model_version", KEPT}

    def _rows(self, scored: DataFrame) -> DataFrame:
        extras = [name for name in scored.columns if name not in self._not_extras]
        if clashes := [name for name in extras if name.lower() in self._taken]:
            raise ConfigError(f"the model adds a column {clashes[0]!r}, a name that the output table needs")
        columns = (value.alias(name) for name, value in self._columns.items())
        return scored.select(*columns, *map(column_named, extras))

    def _batch_name(self, batch_id: int) -> str:
        """The batch's value of ``BATCH_COLUMN``. It has the query's id, since a new checkpoint counts from 0 again."""
        return f"{self._checkpoint.query_id}_{batch_id:012d}"


@dataclass(frozen=True)
class ParquetSink(Sink):
    """Writes a row for each message to Parquet files in ``folder``, exactly once.

    A failed message has its ``error`` and its ``original`` bytes.

    Read the folder with Spark, which tells finished files from those that a crash left. With ``ModelVersions``,
    each micro-batch is a partition folder. Set ``interval`` to get fewer, larger files.
    """

    folder: str | os.PathLike[str]

    chosen_by = "output"

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> ParquetSink:
        return cls(job["output"])

    def open(self, setup: SinkSetup) -> Output:
        folder = HadoopLocation(setup.spark, os.fspath(self.folder))
        _check_layout(folder, setup)
        return _ParquetOutput(str(folder), setup)


def _check_layout(folder: HadoopLocation, setup: SinkSetup) -> None:
    """Refuses an output folder that does not fit the job. Spark would write to it, but readers would miss rows."""
    names = [name for name in folder.names() if name == SINK_LOG or not name.startswith(("_", "."))]
    checkpoint, has_sink_log = setup.checkpoint, bool((folder / SINK_LOG).names())
    if setup.by_batch:
        is_foreign = any(not name.startswith(f"{BATCH_COLUMN}=") for name in names)
    else:
        is_foreign = bool(names) and SINK_LOG not in names
    if is_foreign:
        raise ConfigError(
            f"{folder} holds files in another layout (a job that follows model versions has its own), "
            "and readers would see only part of the rows; choose a new output folder"
        )
    if has_sink_log and checkpoint.is_new():
        raise ConfigError(
            f"{folder} was written under another checkpoint than {checkpoint.root}, and Spark would "
            "drop this job's first batches as already written; use that checkpoint, or a new output folder"
        )
    if not setup.by_batch and not has_sink_log and checkpoint.last_committed_batch() >= 0:
        raise ConfigError(
            f"the batches that the checkpoint {checkpoint.root} has done went elsewhere than {folder}, and "
            "Spark cannot read a folder that lacks the first of them; give the job a new checkpoint"
        )


class _ParquetOutput(_RowOutput):
    def __init__(self, folder: str, setup: SinkSetup) -> None:
        super().__init__(setup)
        self._folder = folder

    def stream(self, scored: DataFrame) -> DataStreamWriter:
        return self._rows(scored).writeStream.format("parquet").option("path", self._folder)

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        """Each batch has a partition folder of its own, which a replay replaces."""
        folder = f"{self._folder}/{BATCH_COLUMN}={self._batch_name(batch_id)}"
        self._rows(scored).write.mode("overwrite").parquet(folder)


@dataclass(frozen=True)
class TableSink(Sink):
    """Appends a row for each message to the table ``name``, exactly once. It is made if it does not exist."""

    name: str

    chosen_by = "output_table"

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> TableSink:
        return cls(job["output_table"])

    def open(self, setup: SinkSetup) -> Output:
        return _TableOutput(TableName.resolved(setup.spark, self.name), setup)


class _TableOutput(_RowOutput):
    def __init__(self, table: TableName, setup: SinkSetup) -> None:
        table.check_database(setup.spark)
        super().__init__(setup)
        self._table, self._name, self._spark = table, str(table), setup.spark
        self._follows_versions = setup.by_batch
        self._last_replayable = setup.checkpoint.last_planned_batch()

    def check(self, scored: DataFrame) -> None:
        """Makes the table, or makes sure that it has the columns of the rows."""
        spark, ours = self._spark, self._rows(scored).withColumn(BATCH_COLUMN, F.lit(None).cast("string"))
        if not spark.catalog.tableExists(self._name):
            columns = (F.lit(None).cast(field.dataType).alias(field.name) for field in ours.schema)
            spark.range(0).select(*columns).write.saveAsTable(self._name)
        describe_table(spark, self._table)  # This refuses a view.
        table = spark.table(self._name)
        needed, found = ({column.lower(): type for column, type in df.dtypes} for df in (ours, table))
        # Followed versions may differ in their extra columns, so only one side need have such a column.
        may_be_absent = (needed.keys() ^ found.keys()) - self._taken if self._follows_versions else set()
        may_be_absent -= {name.lower() for name in self._columns}
        if differences := [
            f"{column} is {found.get(column, 'absent')} there and {needed.get(column, 'absent')} here"
            for column in needed | found
            if needed.get(column) != found.get(column) and column not in may_be_absent
        ]:
            raise ConfigError(
                f"the table {'.'.join(self._table.parts[1:])} has other columns than this job writes "
                f"({'; '.join(differences)}); alter it, or name a new table"
            )

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        batch = self._batch_name(batch_id)
        rows = self._rows(scored).withColumn(BATCH_COLUMN, F.lit(batch))
        if batch_id <= self._last_replayable:
            rows = self._not_yet_written(rows, batch)
        self._with_the_tables_columns(rows).write.insertInto(self._name)
        self._spark.catalog.refreshTable(self._name)  # Spark wrote the batch in a copy of the user's session.

    def _with_the_tables_columns(self, rows: DataFrame) -> DataFrame:
        """Returns the rows with the table's columns, in the table's order.

        If a later model version brings an extra column, it is added to the table. A column that the rows lack is null.
        """
        spark = rows.sparkSession
        known = {name.lower() for name in spark.table(self._name).columns}
        if added := [f"{quoted(name)} {type}" for name, type in rows.dtypes if name.lower() not in known]:
            spark.sql(f"ALTER TABLE {self._name} ADD COLUMNS ({', '.join(added)})")
        given = {name.lower() for name in rows.columns}
        columns = (
            column_named(field.name) if field.name.lower() in given else F.lit(None).cast(field.dataType)
            for field in spark.table(self._name).schema
        )
        return rows.select(*columns)

    def _not_yet_written(self, rows: DataFrame, batch: str) -> DataFrame:
        """Returns the rows of a replayed batch that the table does not have yet.

        Before a crash, a plain Parquet table may have got some of a batch's files and not the others.
        """
        rows.sparkSession.catalog.refreshTable(self._name)
        written = rows.sparkSession.table(self._name).where(F.col(BATCH_COLUMN) == batch)
        same = (rows[name].eqNullSafe(written[name]) for name in self._origin)
        return rows.join(written, functools.reduce(operator.and_, same), "left_anti")


@dataclass(frozen=True)
class ForeachBatchSink(Sink):
    """Calls ``function(rows, batch_id)`` on the driver, as Spark's ``foreachBatch`` does.

    The rows are scored once, however often the function reads them. After a crash it may get a batch again.
    """

    function: Callable[[DataFrame, int], None]

    def open(self, setup: SinkSetup) -> Output:
        if not callable(self.function):
            raise ConfigError(f"ForeachBatchSink takes a function of (rows, batch_id), got {self.function!r}")
        return _FunctionOutput(self.function, setup)


class _FunctionOutput(_RowOutput):
    def __init__(self, function: Callable[[DataFrame, int], None], setup: SinkSetup) -> None:
        super().__init__(setup)
        self._function = function

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        self._function(self._rows(scored), batch_id)
