"""A Parquet table in Spark's own catalog.

Spark overwrites such a table by deleting it first, and cannot replace rows. So its folder is written as a path is,
and the catalog is told afterwards.
"""

from __future__ import annotations

from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ...errors import ConfigError
from ...spark.schema import quoted
from ...storage.hadoop import HadoopLocation
from ..results import ResultColumns
from .catalog import TableFacts, TableName
from .files import FileOutput
from .layout import differences, refuse_differences, settled_partitions
from .target import Target


class ParquetTable(FileOutput):
    def __init__(
        self, spark: SparkSession, target: Target, name: TableName, facts: TableFacts | None
    ) -> None:
        """``facts`` is None for a table that does not exist yet."""
        super().__init__(spark, target, "parquet", name.folder(spark))
        self._name, self._exists = name, facts is not None
        if facts:
            self.partition_by = settled_partitions(target, facts.partition_by)

    def check(self) -> None:
        # Another run may have made it before this one had the claim.
        self._exists = self._exists or self.spark.catalog.tableExists(str(self._name))
        if not self._exists and self._has_files(self.location):
            raise ConfigError(
                f"the catalog has no {self.target.name}, but its folder {self.location} holds files. A session "
                "without Hive forgets its tables: enable Hive support, write to that path instead, or remove it"
            )
        super().check()
        if self._exists and self.target.key and not self.target.overwrite:
            self._tell_catalog()  # A run may have been killed just before it did.

    def check_columns(self, schema: T.StructType) -> None:
        super().check_columns(schema)
        self._schema = schema
        if not self._exists:
            return
        table = self.spark.table(str(self._name))
        refuse_differences(self.target, differences(table.schema, schema), "drop it, or write to a new table")
        uris = {unquote(file).rpartition("/")[0] for file in table.inputFiles()}
        folders = [HadoopLocation(self.spark, uri).resolved() for uri in uris]
        if outside := [folder for folder in folders if not f"{folder}/".startswith(f"{self.location}/")]:
            raise ConfigError(
                f"the output {self.target.name} has a partition outside its folder, at {outside[0]}"
            )

    def publish(self) -> None:
        if not self._exists:
            self._create()
        super().publish()
        self._tell_catalog()

    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        super().merge(rows, results, failed)
        if self._existing is not None:
            self._tell_catalog()

    def _create(self) -> None:
        """Without rows, since a run that died between writing and naming them would block the next."""
        nullable = T.StructType([T.StructField(each.name, each.dataType) for each in self._schema])
        columns = self.spark._jsparkSession.parseDataType(nullable.json()).toDDL()
        partitions = (
            f"PARTITIONED BY ({', '.join(map(quoted, self.partition_by))})" if self.partition_by else ""
        )
        self.spark.sql(f"CREATE TABLE {self._name} ({columns}) USING parquet {partitions}")

    def _tell_catalog(self) -> None:
        if self.partition_by:
            self.spark.sql(f"MSCK REPAIR TABLE {self._name} SYNC PARTITIONS")
        self.spark.catalog.refreshTable(str(self._name))
