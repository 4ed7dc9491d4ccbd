"""Names a table in one of Spark's catalogs, and finds out what it is. Batch jobs and a stream's table sink use this."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyspark.sql import SparkSession
from pyspark.sql import types as T

from ...core.errors import ConfigError
from ...spark.schema import quoted
from ...storage.hadoop import HadoopLocation

_SESSION_CATALOG = "spark_catalog"
_PART = r"`(?:[^`]|``)+`|\w+"


@dataclass(frozen=True)
class TableName:
    parts: tuple[str, ...]
    """The catalog, the namespace and the table."""

    @classmethod
    def resolved(cls, spark: SparkSession, name: str) -> TableName:
        """Parses a name as the user wrote it, and completes it from the session's current catalog and database."""
        if not isinstance(name, str) or not re.fullmatch(rf"({_PART})(\.({_PART}))*", name):
            raise ConfigError(f"expected a table's name, such as db.scores or db.`new scores`, got {name!r}")
        parts = [
            part[1:-1].replace("``", "`") if part[0] == "`" else part for part in re.findall(_PART, name)
        ]
        if len(parts) == 1:
            parts[:0] = filter(None, spark.catalog.currentDatabase().split("."))
        elif len(parts) > 2 or spark.conf.get(f"spark.sql.catalog.{parts[0]}", None):
            return cls(tuple(parts))
        return cls((spark.catalog.currentCatalog(), *parts))

    @property
    def is_in_session_catalog(self) -> bool:
        return self.parts[0].lower() == _SESSION_CATALOG

    def __str__(self) -> str:
        """The name in backticks, which is safe to put into SQL."""
        return ".".join(map(quoted, self.parts))

    def check_database(self, spark: SparkSession) -> None:
        if not spark.catalog.databaseExists(".".join(map(quoted, self.parts[:-1]))):
            raise ConfigError(f"the database {'.'.join(self.parts[1:-1])} does not exist")

    def add_columns(self, spark: SparkSession, columns: Sequence[T.StructField]) -> None:
        if columns:
            spark.sql(f"ALTER TABLE {self} ADD COLUMNS ({as_ddl(spark, columns)})")

    def folder(self, spark: SparkSession) -> HadoopLocation:
        """Where the session's catalog has the table, or would put it. This asks the JVM, since the way in which SQL
        spells the path differs between versions of Spark.
        """
        state = spark._jsparkSession.sessionState()
        catalog = state.catalog()
        name = state.sqlParser().parseTableIdentifier(".".join(map(quoted, self.parts[1:])))
        exists = catalog.tableExists(name)
        uri = catalog.getTableMetadata(name).location() if exists else catalog.defaultTablePath(name)
        return HadoopLocation(spark, uri).resolved()


@dataclass(frozen=True)
class TableFacts:
    format: str
    location: str | None
    partition_by: tuple[str, ...]
    is_bucketed: bool
    transforms: tuple[str, ...] = ()
    """The partition expressions, such as Iceberg's ``days(at)``, of a table that has no ``partition_by``."""


def as_ddl(spark: SparkSession, columns: Iterable[T.StructField]) -> str:
    """The columns as they are written in ``CREATE TABLE``. All of them are made nullable."""
    nullable = T.StructType([T.StructField(each.name, each.dataType) for each in columns])
    return spark._jsparkSession.parseDataType(nullable.json()).toDDL()


def describe_table(spark: SparkSession, name: TableName) -> TableFacts:
    rows = [(row[0], row[1]) for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()]

    def section(title: str) -> list[tuple[str, str]]:
        after = list(itertools.dropwhile(lambda row: row != (title, ""), rows))[1:]
        return [row for row in itertools.takewhile(lambda row: row[0], after) if row[0] != "# col_name"]

    details = dict(section("# Detailed Table Information"))
    if not details or details.get("Type") == "VIEW":
        raise ConfigError(f"{'.'.join(name.parts)} is a view, and no table to write")
    partitions = tuple(column.strip("`") for column, _ in section("# Partition Information"))
    transforms = tuple(expression for _, expression in section("# Partitioning") if expression)
    format, location = details.get("Provider", "").lower(), details.get("Location")
    return TableFacts(format, location, partitions, "Num Buckets" in details, transforms)
