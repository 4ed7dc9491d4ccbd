"""Each micro-batch's rows to a catalog table, or to a function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..batch.outputs.catalog import TableName, describe_table
from ..core.errors import ConfigError
from ..spark.schema import column_named
from .base import Output, Sink, SinkSetup
from .rows import BATCH_COLUMN, ResultRows


@dataclass(frozen=True)
class TableSink(Sink):
    """Appends a row for each message to the table ``name``, exactly once. It is made if it does not exist."""

    name: str

    chosen_by = "output_table"

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> TableSink:
        if job["reply"]:
            raise ConfigError("--reply needs --output-topic or --redis: a table holds typed predictions")
        return cls(job["output_table"])

    def open(self, setup: SinkSetup) -> Output:
        return _TableOutput(TableName.resolved(setup.spark, self.name), setup)


class _TableOutput(Output):
    def __init__(self, name: TableName, setup: SinkSetup) -> None:
        name.check_database(setup.spark)
        self._name, self._spark, self._rows = name, setup.spark, ResultRows(setup)
        self._last_replayable = setup.checkpoint.last_planned_batch()
        self._order: list[str] = []

    def check(self, scored: DataFrame) -> None:
        spark, name = self._spark, str(self._name)
        ours = self._rows.of(scored).withColumn(BATCH_COLUMN, F.lit(None).cast("string"))
        if not spark.catalog.tableExists(name):
            spark.range(0).select(
                *(F.lit(None).cast(f.dataType).alias(f.name) for f in ours.schema)
            ).write.saveAsTable(name)
        describe_table(spark, self._name)  # refuses a view
        needed, found = (
            {column.lower(): type for column, type in df.dtypes} for df in (ours, spark.table(name))
        )
        if differing := [column for column in needed | found if needed.get(column) != found.get(column)]:
            told = (
                f"{c} is {found.get(c, 'absent')} there and {needed.get(c, 'absent')} here" for c in differing
            )
            raise ConfigError(
                f"the table {'.'.join(self._name.parts[1:])} has other columns than this job writes "
                f"({'; '.join(told)}); alter it, or name a new table"
            )
        self._order = spark.table(name).columns

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        batch = self._rows.batch_name(batch_id)
        rows = self._rows.of(scored).withColumn(BATCH_COLUMN, F.lit(batch))
        if batch_id <= self._last_replayable:
            rows = self._not_yet_written(rows, batch)
        rows.select(*map(column_named, self._order)).write.insertInto(str(self._name))
        self._spark.catalog.refreshTable(str(self._name))  # The batch has a session of its own.

    def _not_yet_written(self, rows: DataFrame, batch: str) -> DataFrame:
        """Of a batch that is replayed. A plain Parquet table may have got some of its files and not others."""
        rows.sparkSession.catalog.refreshTable(str(self._name))
        written = rows.sparkSession.table(str(self._name)).where(F.col(BATCH_COLUMN) == batch)
        same = (rows[name].eqNullSafe(written[name]) for name in self._rows.origin)
        return rows.join(written, functools.reduce(operator.and_, same), "left_anti")


@dataclass(frozen=True)
class ForeachBatchSink(Sink):
    """Calls ``function(rows, batch_id)`` on the driver, as Spark's ``foreachBatch`` does.

    The rows are scored already, however often the function reads them. After a crash it may get a batch again.
    """

    function: Callable[[DataFrame, int], None]

    def open(self, setup: SinkSetup) -> Output:
        if not callable(self.function):
            raise ConfigError(f"ForeachBatchSink takes a function of (rows, batch_id), got {self.function!r}")
        return _FunctionOutput(self.function, ResultRows(setup))


@dataclass(frozen=True)
class _FunctionOutput(Output):
    function: Callable[[DataFrame, int], None]
    rows: ResultRows

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        self.function(self.rows.of(scored), batch_id)
