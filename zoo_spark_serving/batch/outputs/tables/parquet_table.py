"""A Parquet table in Spark's own catalog.

Spark overwrites such a table by deleting it first, and cannot replace rows. So its folder is written as a path is,
and the catalog is told afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from urllib.parse import unquote

from pyspark.sql import SparkSession
from pyspark.sql import types as T

from ....core.errors import ConfigError
from ....spark.schema import quoted
from ....storage.hadoop import HadoopLocation
from ...results import ResultColumns
from ..catalog import TableFacts, TableName, as_ddl
from ..files import FileOutput
from ..layout import differences, gained_columns, refuse_differences, settled_partitions
from ..target import Target


class ParquetTable(FileOutput):
    def __init__(
        self, spark: SparkSession, target: Target, name: TableName, facts: TableFacts | None
    ) -> None:
        """``facts`` is None for a table that does not exist yet."""
        super().__init__(spark, target, "parquet", name.folder(spark))
        self._name, self._exists = name, facts is not None
        self._gained: list[T.StructField] = []
        if facts:
            self.partition_by = settled_partitions(target, facts.partition_by)

    def check(self) -> None:
        # Another run may have made it before this one had the claim.
        self._exists = self._exists or self.spark.catalog.tableExists(str(self._name))
        self._recover()
        if not self._exists and self._has_files(self.location):
            raise ConfigError(
                f"the catalog has no {self.target.name}, but its folder {self.location} holds files. A session "
                "without Hive forgets its tables: enable Hive support, write to that path instead, or remove it"
            )
        self._check_contents()
        if self._exists and self.target.key and not self.target.overwrite:
            self._tell_catalog()  # A run may have been killed just before it did.

    def stored_types(self) -> dict[str, T.DataType]:
        columns = self.spark.table(str(self._name)).schema if self._exists else ()
        return {each.name: each.dataType for each in columns}

    def check_columns(self, schema: T.StructType, results: ResultColumns) -> None:
        super().check_columns(schema, results)
        self._schema = schema
        if not self._exists:
            return
        table = self.spark.table(str(self._name))
        self._gained = gained_columns(table.schema, schema, results)
        # A run without a key leaves the hashes of one with a key null.
        spare = {results.input_hash} - set(schema.names)
        columns = T.StructType([*(each for each in table.schema if each.name not in spare), *self._gained])
        refuse_differences(self.target, differences(columns, schema), "drop it, or write to a new table")
        uris = {unquote(file).rpartition("/")[0] for file in table.inputFiles()}
        folders = [HadoopLocation(self.spark, uri).resolved() for uri in uris]
        if outside := [folder for folder in folders if not f"{folder}/".startswith(f"{self.location}/")]:
            raise ConfigError(
                f"the output {self.target.name} has a partition outside its folder, at {outside[0]}"
            )

    @contextlib.contextmanager
    def _changing_files(self) -> Iterator[None]:
        """A new table is named before it has rows, since a run that died between the two would block the next."""
        if not self._exists:
            names = ", ".join(map(quoted, self.partition_by))
            partitions, columns = f"PARTITIONED BY ({names})" * bool(names), as_ddl(self.spark, self._schema)
            self.spark.sql(f"CREATE TABLE {self._name} ({columns}) USING parquet {partitions}")
        self._name.add_columns(self.spark, self._gained)
        with super()._changing_files():
            yield
        self._tell_catalog()

    def _tell_catalog(self) -> None:
        if self.partition_by:
            self.spark.sql(f"MSCK REPAIR TABLE {self._name} SYNC PARTITIONS")
        self.spark.catalog.refreshTable(str(self._name))
