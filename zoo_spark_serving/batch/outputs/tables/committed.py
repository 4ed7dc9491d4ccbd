"""Delta Lake, and other tables that Spark's own writers commit."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ....core.errors import ConfigError, describe
from ....spark.schema import column_named, quoted
from ....spark.session import spark_settings
from ....spark.table_folders import needing_delta
from ...paths import exact_reader
from ...report import Report
from ...results import ResultColumns
from ..base import Destination, check_all_arrived, write_and_count
from ..catalog import TableFacts, TableName
from ..layout import differences, gained_columns, refuse_differences, settled_partitions
from ..small_files import compact_table
from ..sources import place_of, place_of_table
from ..target import Target
from ..writer import Writer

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
        self._gained: list[T.StructField] = []
        self._staged: DataFrame

    def check(self) -> None:
        if self.target.key and self.format not in (*_WITH_TRANSACTIONS, None):
            kind = "bucketed" if self._facts and self._facts.is_bucketed else self.format
            raise ConfigError(
                f"a job with a key replaces rows, which the {kind} {self.target.name} cannot; use Parquet or Delta"
            )
        if self._facts and not self.target.key and not self._rows().isEmpty():
            self.target.refuse_existing()

    def places(self) -> list[str]:
        paths = [
            self._name.parts[-1] if self.target.path else None,
            self._facts.location if self._facts else None,
        ]
        return [place_of_table(self._name.parts), *(place_of(self.spark, path) for path in paths if path)]

    def check_columns(self, schema: T.StructType, results: ResultColumns) -> None:
        super().check_columns(schema, results)
        if self._facts:
            stored, is_transactional = self._rows().schema, self.format in _WITH_TRANSACTIONS
            self._gained = gained_columns(stored, schema, results) if self._adds and self.target.key else []
            found = differences(T.StructType([*stored, *self._gained]), schema, self.format)
            self._changes_columns = bool(found) and self.target.overwrite and is_transactional
            if not self._changes_columns:
                advice = None if is_transactional else "drop it, or write to a new table"
                refuse_differences(self.target, found, advice)
                self.partition_by = settled_partitions(self.target, self._facts.partition_by)
            elif not self.partition_by:
                self.partition_by = tuple(name for name in self._facts.partition_by if name in schema.names)
        if self.format == "delta" and (self._facts is None or self._changes_columns):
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

    def stored_types(self) -> dict[str, T.DataType]:
        return {each.name: each.dataType for each in self._rows().schema} if self._adds else {}

    def existing(self, schema: T.StructType, results: ResultColumns) -> DataFrame | None:
        return self._rows() if self._adds else None

    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        self._staged = rows
        if not self._adds:
            self.publish()
            return
        self.workspace.confirm_claim()
        self._name.add_columns(self.spark, self._gained)
        same_key = " AND ".join(f"old.{key} = new.{key}" for key in map(quoted, self.target.key))
        is_deleted = f"new.{quoted(results.name('model_version'))} IS NULL"
        self._with_view(
            rows,
            lambda view: (
                f"MERGE INTO {self._name} old USING {view} new ON {same_key} "
                f"WHEN MATCHED AND {is_deleted} THEN DELETE WHEN MATCHED THEN UPDATE SET * "
                f"WHEN NOT MATCHED AND NOT {is_deleted} THEN INSERT *"
            ),
        )
        compact_table(self.spark, self._name, self.format)

    def _with_view(self, rows: DataFrame, statement: Callable[[str], str]) -> None:
        rows.createTempView(view := f"scored_{uuid.uuid4().hex}")
        try:
            self.spark.sql(statement(view))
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
            elif self._facts and self.format == "iceberg":
                self._replace_iceberg(self._facts)
            else:
                self._define(self._staged)

    def _insert(self) -> None:
        in_order = self._staged.select(*map(column_named, self._rows().columns))
        in_order.write.insertInto(str(self._name), overwrite=self.target.overwrite)

    def _define(self, rows: DataFrame) -> None:
        writer = rows.write.partitionBy(*self.partition_by) if self.partition_by else rows.write
        writer = writer.format(self.format) if self.format else writer
        writer = writer.mode("overwrite").option("overwriteSchema", True) if self._facts else writer
        if self.target.path:
            writer.save(self._name.parts[-1])
            return
        try:
            writer.saveAsTable(str(self._name))
        except AnalysisException as error:
            # Delta 3.3 on a recent Spark 3.5 cannot replace a table by name. Unity Catalog allows no other way.
            if not (self._facts and self.format == "delta" and "truncate in batch mode" in str(error)):
                raise
            writer.save(self.spark.sql(f"DESCRIBE DETAIL {self._name}").first().location)
            self.spark.catalog.refreshTable(str(self._name))

    def _replace_iceberg(self, facts: TableFacts) -> None:
        """Only SQL can give the new table the old one's partition transforms, as far as their columns stay."""
        columns, parts = self._staged.columns, list(map(quoted, self.partition_by))
        if not self.target.partition_by:
            parts += [each for each in facts.transforms if _column_in(each) in columns]
        partitions = f"PARTITIONED BY ({', '.join(parts)})" * bool(parts)
        self._with_view(
            self._staged,
            lambda view: f"REPLACE TABLE {self._name} USING iceberg {partitions} AS SELECT * FROM {view}",
        )


def _column_in(transform: str) -> str:
    """``at`` for ``days(at)``, and ``user`` for ``bucket(8, user.id)``."""
    first, *_ = re.findall(r"`((?:[^`]|``)+)`|\b(?!\d+\b)(\w+)\b(?!\()", transform)
    return first[0].replace("``", "`") or first[1]
