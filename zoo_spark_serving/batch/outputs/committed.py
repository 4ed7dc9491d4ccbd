"""Delta Lake, and other tables that Spark's own writers commit."""

from __future__ import annotations

import uuid

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ...errors import ConfigError, describe
from ...spark.parquet.table_folders import needing_delta
from ...spark.schema import column_named, quoted
from ...spark.session import spark_settings
from ..paths import exact_reader
from ..report import Report
from ..results import ResultColumns
from .base import Destination, check_all_arrived, write_and_count
from .catalog import TableFacts, TableName
from .layout import differences, refuse_differences, settled_partitions
from .target import Target
from .writer import Writer

_WITH_TRANSACTIONS = ("delta", "iceberg")


class CommittedOutput(Destination):
    def __init__(
        self,
        spark: SparkSession,
        target: Target,
        name: TableName,
        format: str | None,
        facts: TableFacts | None,
    ) -> None:
        """A Delta folder has a ``name`` too. ``format`` is None for a catalog's own, and ``facts`` for a new table."""
        super().__init__(spark, target)
        self.format, self._name, self._facts = format, name, facts
        self._changes_columns = False
        self._staged: DataFrame

    def check(self) -> None:
        if self.target.key and self.format not in (*_WITH_TRANSACTIONS, None):
            kind = "bucketed" if self._facts and self._facts.is_bucketed else self.format
            raise ConfigError(
                f"a job with a key replaces rows, which the {kind} {self.target.name} cannot; use Parquet or Delta"
            )
        if self._facts and not self.target.key and not self._rows().isEmpty():
            self.target.refuse_existing()

    def check_columns(self, schema: T.StructType) -> None:
        super().check_columns(schema)
        found = differences(self._rows().schema, schema) if self._facts else []
        self._changes_columns = bool(found) and self.target.overwrite and self.format in _WITH_TRANSACTIONS
        if self._facts and not self._changes_columns:
            refuse_differences(
                self.target,
                found,
                None if self.format in _WITH_TRANSACTIONS else "drop it, or write to a new table",
            )
            self.partition_by = settled_partitions(self.target, self._facts.partition_by)
        elif self.format == "delta":
            self._rehearse(schema)

    def stage(self, scored: DataFrame, results: ResultColumns) -> Report:
        path = str(self.workspace.scratch / "rows")
        report = write_and_count(scored, results, Writer("parquet", results), path)
        self._staged = exact_reader(self.spark).schema(results.without_timings(scored).schema).parquet(path)
        check_all_arrived(self._staged.count(), report.rows, path)
        return report

    def publish(self) -> None:
        self.workspace.confirm_claim()
        self._commit()

    def existing(self, schema: T.StructType) -> DataFrame | None:
        return self._rows() if self._adds else None

    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        self._staged = rows
        if not self._adds:
            self.publish()
            return
        self.workspace.confirm_claim()
        rows.createTempView(view := f"scored_{uuid.uuid4().hex}")
        same_key = " AND ".join(f"old.{key} = new.{key}" for key in map(quoted, self.target.key))
        try:
            self.spark.sql(
                f"MERGE INTO {self._name} old USING {view} new ON {same_key} "
                "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
            )
        finally:
            self.spark.catalog.dropTempView(view)

    @property
    def _adds(self) -> bool:
        return self._facts is not None and not self.target.overwrite

    def _rows(self) -> DataFrame:
        return self.spark.table(str(self._name))

    def _rehearse(self, schema: T.StructType) -> None:
        """Delta may be missing, or refuse a column's name or type. That must not come out after a night's scoring."""
        trial = self.spark.createDataFrame([], schema).limit(0).write.format("delta")
        try:
            with needing_delta(self.target.name):
                trial.save(str(self.workspace.scratch / "trial"))
        except AnalysisException as error:
            raise ConfigError(f"{self.target.name} cannot hold these columns: {describe(error)}") from None

    def _commit(self) -> None:
        # Or an overwrite would leave the partitions that have no new rows.
        with spark_settings(self.spark, {"spark.sql.sources.partitionOverwriteMode": "static"}):
            if self._facts and not self._changes_columns:
                self._insert()
            elif self._facts is None and self._name.is_in_session_catalog:
                # This catalog names a table only after its files are written, and a crash between would block it.
                self._define(self._staged.limit(0))
                self._insert()
            else:
                self._define(self._staged)

    def _insert(self) -> None:
        in_order = self._staged.select(*map(column_named, self._rows().columns))
        in_order.write.insertInto(str(self._name), overwrite=self.target.overwrite)

    def _define(self, rows: DataFrame) -> None:
        writer = rows.write.partitionBy(*self.partition_by) if self.partition_by else rows.write
        writer = writer.format(self.format) if self.format else writer
        writer = writer.mode("overwrite").option("overwriteSchema", True) if self._facts else writer
        if self._facts and self.format == "delta":  # Delta 3.3 on a recent Spark 3.5 cannot do this by name.
            writer.save(self.spark.sql(f"DESCRIBE DETAIL {self._name}").first().location)
            self.spark.catalog.refreshTable(str(self._name))
        elif self.target.path:
            writer.save(self._name.parts[-1])
        else:
            writer.saveAsTable(str(self._name))
